package org.underglass.demo

import android.os.PowerManager
import java.io.File
import org.json.JSONArray
import org.json.JSONObject
import org.junit.Assert.assertEquals
import org.junit.Assert.assertFalse
import org.junit.Assert.assertNull
import org.junit.Assert.assertTrue
import org.junit.Test
import org.junit.runner.RunWith
import org.robolectric.RuntimeEnvironment
import org.robolectric.Shadows.shadowOf
import org.robolectric.annotation.GraphicsMode
import org.underglass.demo.core.BUILD_DIRECTORY
import org.underglass.demo.core.InterceptedNetwork
import org.underglass.demo.core.VECTORS_DIRECTORY
import org.underglass.demo.core.benchmark.Benchmark
import org.underglass.demo.core.benchmark.DeviceMonitor
import org.underglass.demo.core.benchmark.ThermalState
import org.underglass.demo.core.getObjects
import org.underglass.demo.core.inference.Accelerator
import org.underglass.demo.core.inference.GoldenData
import org.underglass.demo.core.inference.Network
import org.underglass.demo.core.inference.allocateDirectBuffer
import org.underglass.demo.core.loadGoldenData

/** Tests the benchmark, and the messages that its headless entry point sends to `underglass bench --android`. */
@RunWith(TfliteRobolectricRunner::class)
@GraphicsMode(GraphicsMode.Mode.NATIVE)
class BenchmarkTest {
    /**
     * A network that also supplies the clock. Loading takes 250 ms and 64 MB, and inferences take 100, 110, 120 ms and
     * so on. Every output value is [outputValue].
     */
    private class FakeTimedNetwork(private val outputValue: Int) : DeviceMonitor, Network {
        private var nowNanos = 0L
        private var inferenceCount = 0
        @Volatile private var memoryBytes = 80_000_000L
        override val inputs = listOf(allocateDirectBuffer(TENSOR_BYTES))
        override val outputs = listOf(allocateDirectBuffer(TENSOR_BYTES))
        override val executionPlanLength = 3

        val isThrottled
            get() = nowNanos >= THROTTLING_START_NANOS

        fun simulateLoading(): Network {
            nowNanos += 250_000_000
            memoryBytes += 64_000_000
            return this
        }

        override fun runInference() {
            nowNanos += (100 + 10 * inferenceCount) * 1_000_000L
            inferenceCount += 1
            repeat(TENSOR_BYTES) { outputs[0].put(it, outputValue.toByte()) }
        }

        override fun close() {}

        override fun getTimeNanos() = nowNanos

        override fun getResidentBytes() = memoryBytes

        override fun getThermalState() =
            if (isThrottled) ThermalState("moderate", 0.875) else ThermalState("none", null)
    }

    /** Golden data whose input and expected output are all zeros. */
    private val zeroGoldenData = GoldenData { path ->
        val metadata =
            """{"sha256": "", "operators": 40, "least_db": 38,
                "outputs": [{"type": "uint8", "stride": 1, "peak": 255}]}"""
        if (path == "probe.json") Charsets.UTF_8.encode(metadata).slice() else allocateDirectBuffer(TENSOR_BYTES)
    }

    /** Benchmarks a [FakeTimedNetwork], and returns the JSON string of each progress report. */
    private fun runFakeBenchmark(
        acceleratorName: String,
        runCount: Int = 0,
        sustainedSeconds: Int = 0,
        outputValue: Int = 1,
        loadNetwork: (FakeTimedNetwork) -> Network = FakeTimedNetwork::simulateLoading,
    ): List<String> {
        val fake = FakeTimedNetwork(outputValue)
        val accelerator = Accelerator(acceleratorName) { loadNetwork(fake) }
        val reports = mutableListOf<String>()
        Benchmark(fake).measureModel(zeroGoldenData, accelerator, runCount, sustainedSeconds) { reports += it.toJson() }
        return reports
    }

    /** Returns the keys and JSON strings of a headless run, and adds each argument that it reads to [readNames]. */
    private fun runHeadless(
        acceleratorName: String,
        readNames: MutableSet<String> = mutableSetOf(),
    ): List<Pair<String, String>> {
        val arguments =
            mapOf(
                "folder" to File(VECTORS_DIRECTORY, "third_party_model").path,
                "accelerator" to acceleratorName,
                "threads" to "1",
                "runs" to "3",
                "seconds" to "1",
            )
        fun getArgument(name: String): String {
            readNames += name
            return arguments.getValue(name)
        }

        val messages = mutableListOf<Pair<String, String>>()
        runHeadlessBenchmark(RuntimeEnvironment.getApplication(), ::getArgument) { key, json ->
            messages += key to json
        }
        return messages
    }

    /** The fake adb in `tests/bench/test_android.py` replies from the recorded file. */
    @Test
    fun recordedRepliesMatchTheMessagesOfTheApp() {
        val argumentNames = sortedSetOf<String>()
        val (deviceMessage, missingNpuMessage) = runHeadless("NPU", argumentNames)
        val failingReports =
            runFakeBenchmark("CPU", sustainedSeconds = 10) { fake ->
                InterceptedNetwork(fake.simulateLoading()) { check(!fake.isThrottled) { "simulated driver error" } }
            }
        val description =
            "Written by BenchmarkTest with the app's report code, on a fake clock. These are not measurements."
        val replies =
            JSONObject()
                .put("about", description)
                .put("arguments", JSONArray(argumentNames))
                .put("keys", JSONArray(listOf(deviceMessage.first, missingNpuMessage.first)))
                .put("phone", deviceMessage.second)
                .put("missing", JSONArray(listOf(missingNpuMessage.second)))
                .put("wrong", JSONArray(runFakeBenchmark("GPU", runCount = 5, outputValue = 10)))
                .put("timed", JSONArray(runFakeBenchmark("CPU", runCount = 5)))
                .put("sustained", JSONArray(runFakeBenchmark("CPU", sustainedSeconds = 10)))
                .put("failing", JSONArray(failingReports))
        val actualText = replies.toString(1) + "\n"
        val actualFile = File(BUILD_DIRECTORY, "replies.json")
        actualFile.writeText(actualText)
        val recordedFile = File("android_demo/test_support/replies.json")
        assertTrue(
            "$actualFile differs from $recordedFile; if the change is intended, copy the first over the second",
            recordedFile.isFile && recordedFile.readText() == actualText,
        )
    }

    @Test
    fun measurementsMatchTheFakeClockAndMemory() {
        val (startupReport, latencyReport) = runFakeBenchmark("CPU", runCount = 5).map(::JSONObject)
        assertEquals(350.0, startupReport.getDouble("start_ms"), 0.0)
        assertEquals(64.0, startupReport.getDouble("peak_mb"), 0.0)
        assertEquals(48.13, startupReport.getDouble("agreement_db"), 0.01)
        // After two warm-up inferences, the latencies are 120, 130, 140, 150 and 160 ms.
        assertEquals(140.0, latencyReport.getDouble("median_ms"), 0.0)
        assertEquals(158.0, latencyReport.getDouble("p95_ms"), 0.0)
    }

    @Test
    fun headlessRunAcceptsAThirdPartyModelAndReportsTheThermalStatus() {
        val powerManager = RuntimeEnvironment.getApplication().getSystemService(PowerManager::class.java)
        shadowOf(powerManager).setCurrentThermalStatus(PowerManager.THERMAL_STATUS_SEVERE)
        val finalReport = JSONObject(runHeadless("CPU").last().second)
        assertFalse("$finalReport", finalReport.has("fault"))
        assertTrue("$finalReport", finalReport.getDouble("agreement_db") > 80)
        assertTrue("$finalReport", finalReport.has("p95_ms"))
        assertEquals("severe", finalReport.getObjects("sustained").single().getString("thermal"))
    }

    @Test
    fun nanOutputFailsValidationAndIsNotTimed() {
        val nanAccelerator =
            Accelerator("GPU") { goldenData ->
                val network = Accelerator.createCpu(threadCount = 1).loadNetwork(goldenData)
                InterceptedNetwork(network) { it.outputs[1].putFloat(0, Float.NaN) }
            }
        val goldenData = loadGoldenData("third_party_model")
        val benchmark = Benchmark(FakeTimedNetwork(outputValue = 0))
        // Serializing each report checks that it holds no NaN, which JSON cannot represent.
        val measurement =
            benchmark.measureModel(goldenData, nanAccelerator, runCount = 1, sustainedSeconds = 0) { it.toJson() }
        assertEquals("output PSNR against the host is 0.0 dB, expected at least 38.0 dB", measurement.errorMessage)
        assertNull(measurement.medianMs)
    }

    private companion object {
        const val TENSOR_BYTES = 4
        const val THROTTLING_START_NANOS = 8_000_000_000L
    }
}
