package org.underglass.demo.core.inference

import org.junit.Assert.assertEquals
import org.junit.Assert.assertFalse
import org.junit.Assert.assertNull
import org.junit.Assert.assertSame
import org.junit.Assert.assertTrue
import org.junit.Rule
import org.junit.Test
import org.junit.rules.TemporaryFolder
import org.underglass.demo.core.BUNDLED_CATALOG
import org.underglass.demo.core.InterceptedNetwork
import org.underglass.demo.core.TOLED_PANEL
import org.underglass.demo.core.loadGoldenData

/** Tests accelerator validation and selection, on the x86-64 build of the APK's own runtime. */
class AcceleratorsTest {
    @get:Rule val markerDirectory = TemporaryFolder()
    private val cpu = Accelerator.createCpu(threadCount = 1)
    private val previewGoldenData = GoldenData(TOLED_PANEL.previewModel.files)

    private fun selectAccelerator(vararg accelerators: Accelerator, goldenData: GoldenData = previewGoldenData) =
        AcceleratorSelector(accelerators.toList(), markerDirectory.root).selectAccelerator(goldenData)

    private fun copyBlueToRed(network: Network) {
        val output = network.outputs[0]
        for (offset in 0 until output.capacity() step 3) output.put(offset, output.get(offset + 2))
    }

    private fun flipLowestBits(network: Network) {
        val output = network.outputs[0]
        for (offset in 0 until output.capacity()) output.put(offset, (output.get(offset).toInt() xor 1).toByte())
    }

    @Test
    fun everyBundledModelPassesValidationOnXnnpack() {
        for (panel in BUNDLED_CATALOG.panels) {
            val models =
                with(panel) { listOfNotNull(previewModel, previewSimulator, stillModel, stillSimulator, faceModel) }
            for (model in models) {
                val goldenData = GoldenData(model.files)
                val selection = selectAccelerator(cpu, goldenData = goldenData)
                val status = selection.statuses.single()
                println("${panel.name} $model: ${status.reason}")
                assertTrue(status.reason, status.isAccepted)
                selection.network!!.use {
                    assertTrue("no operator is delegated to XNNPACK", it.executionPlanLength < goldenData.operatorCount)
                }
            }
        }
    }

    @Test
    fun unsupportedOperatorVersionIsRejected() {
        val status = selectAccelerator(cpu, goldenData = loadGoldenData("unsupported_model")).statuses.single()
        assertFalse(status.isAccepted)
        assertTrue(status.reason, "version '99'" in status.reason)
    }

    @Test
    fun firstValidAcceleratorIsSelectedAndRejectedNetworksAreClosed() {
        fun loadOnCpu() = cpu.loadNetwork(previewGoldenData)
        val inaccurate = InterceptedNetwork(loadOnCpu(), afterInference = ::copyBlueToRed)
        val undelegated = InterceptedNetwork(loadOnCpu(), executionPlanLength = previewGoldenData.operatorCount)
        val throwing = InterceptedNetwork(loadOnCpu()) { error("out of\n  memory") }
        val valid = InterceptedNetwork(loadOnCpu(), afterInference = ::flipLowestBits)
        val selection =
            selectAccelerator(
                Accelerator("missing") { throw UnsatisfiedLinkError("no libOpenCL") },
                Accelerator("inaccurate") { inaccurate },
                Accelerator("undelegated") { undelegated },
                Accelerator("throwing") { throwing },
                Accelerator("valid") { valid },
                Accelerator("unused") { throw AssertionError() },
            )
        assertSame(valid, selection.network)
        assertTrue(inaccurate.isClosed && undelegated.isClosed && throwing.isClosed)
        assertFalse(valid.isClosed)
        // An error of one code value at every sample is a PSNR of 48.1 dB.
        val expectedSubstrings =
            listOf("no libOpenCL", "expected at least", "fall back to the CPU", "out of memory", "is 48.1 dB")
        assertEquals(expectedSubstrings.size, selection.statuses.size)
        for ((status, expected) in selection.statuses.zip(expectedSubstrings)) {
            assertTrue(status.reason, expected in status.reason)
        }
        valid.close()
    }

    @Test
    fun acceleratorThatReturnsItsInputIsRejected() {
        val passthrough =
            Accelerator("passthrough") { goldenData ->
                InterceptedNetwork(cpu.loadNetwork(goldenData)) { it.outputs[0].put(it.inputs[0]) }
            }
        for (panel in BUNDLED_CATALOG.panels) {
            for (model in listOfNotNull(panel.previewModel, panel.previewSimulator, panel.faceModel)) {
                assertNull("$model", selectAccelerator(passthrough, goldenData = GoldenData(model.files)).network)
            }
        }
    }

    @Test
    fun crashedAcceleratorIsSkippedUntilMarkersAreCleared() {
        // A copy of the marker directory, made during an attempt, is what a crashed process leaves behind.
        val directoryAfterCrash = markerDirectory.newFolder("after_crash")
        val originalDirectory = markerDirectory.newFolder("original")
        val crashingNpu =
            Accelerator("NPU") {
                originalDirectory.copyRecursively(directoryAfterCrash)
                error("simulated crash")
            }
        AcceleratorSelector(listOf(crashingNpu), originalDirectory).selectAccelerator(previewGoldenData)
        assertTrue(originalDirectory.list()!!.isEmpty())

        val selector = AcceleratorSelector(listOf(Accelerator("NPU", cpu.loadNetwork), cpu), directoryAfterCrash)
        fun getDecisions(): List<Pair<String, Boolean>> {
            val selection = selector.selectAccelerator(previewGoldenData)
            selection.network!!.close()
            return selection.statuses.map { it.acceleratorName to it.isAccepted }
        }
        repeat(2) { assertEquals(listOf("NPU" to false, "CPU" to true), getDecisions()) }
        selector.clearCrashMarkers()
        assertEquals(listOf("NPU" to true), getDecisions())
    }
}
