package org.underglass.demo.core.inference

import com.sun.management.ThreadMXBean
import java.lang.management.ManagementFactory
import org.junit.Assert.assertEquals
import org.junit.Assert.assertFalse
import org.junit.Assert.assertThrows
import org.junit.Assert.assertTrue
import org.junit.Rule
import org.junit.Test
import org.junit.rules.TemporaryFolder
import org.underglass.demo.core.BUNDLED_CATALOG
import org.underglass.demo.core.SELFIE_VECTOR
import org.underglass.demo.core.TOLED_PANEL
import org.underglass.demo.core.computePsnr
import org.underglass.demo.core.face.FaceDetector
import org.underglass.demo.core.face.FaceRefiner
import org.underglass.demo.core.image.YuvFrame
import org.underglass.demo.core.image.downsampleTo
import org.underglass.demo.core.loadFrame
import org.underglass.demo.core.loadImage
import org.underglass.demo.core.toFace
import org.underglass.demo.core.util.formatInvariant

/** Compares the preview and still pipelines with the Python code, on the x86-64 build of the APK's own runtime. */
class PipelinesTest {
    @get:Rule val markerDirectory = TemporaryFolder()
    private val cpu = Accelerator.createCpu(threadCount = 1)

    private fun createLoader(accelerator: Accelerator) =
        NetworkLoader(AcceleratorSelector(listOf(accelerator), markerDirectory.root)) { _, _ -> }

    private fun restoreSelfie(accelerator: Accelerator): StillResult =
        createLoader(accelerator).use { loader ->
            val mode = CameraMode(TOLED_PANEL, isSimulated = false)
            val pipeline = StillPipeline(mode, loader, BUNDLED_CATALOG.assets, threadCount = 1)
            pipeline.restoreImage(SELFIE_VECTOR.loadImage("capture"))
        }

    /** Calls [block] with a simulated preview pipeline that has processed the given frame once. */
    private fun withSimulatedPreview(block: (PreviewPipeline, YuvFrame) -> Unit) {
        createLoader(cpu).use { loader ->
            val pipeline = PreviewPipeline(CameraMode(TOLED_PANEL, isSimulated = true), loader)
            val frame = SELFIE_VECTOR.loadFrame(rowPadding = 64, chromaPixelStride = 2)
            pipeline.processFrame(frame)
            block(pipeline, frame)
        }
    }

    @Test
    fun loadErrorNamesTheModelAndTheCause() {
        val loader = createLoader(Accelerator("CPU") { error("out of memory") })
        val error = assertThrows(IllegalStateException::class.java) { loader.loadNetwork(TOLED_PANEL.stillModel) }
        assertEquals("no accelerator can run model photo 2048x1024: out of memory", error.message)
    }

    @Test
    fun stillMatchesPythonRestore() {
        val result = restoreSelfie(cpu)
        val capture = SELFIE_VECTOR.loadImage("capture")
        val coarseOutput = SELFIE_VECTOR.loadImage("coarse_output")
        val expected = SELFIE_VECTOR.loadImage("restored")
        val detector =
            FaceDetector(
                TfliteNetwork(BUNDLED_CATALOG.assets.readFile("face_detector.tflite"), threadCount = 1),
                TfliteNetwork(BUNDLED_CATALOG.assets.readFile("face_mesh.tflite"), threadCount = 1),
            )
        assertEquals(1, result.faceCount)
        // The two detectors' landmarks differ slightly, which changes the INT8 rounding. So each step is compared alone.
        createLoader(cpu).use { loader ->
            val refiner = FaceRefiner(loader.loadNetwork(TOLED_PANEL.faceModel!!))
            val detectedFaces = detector.detectFaces(coarseOutput, TOLED_PANEL.encoding)
            assertTrue(result.restored.computePsnr(refiner.refineFaces(capture, coarseOutput, detectedFaces)) > 80)

            val pythonFaces = listOf(SELFIE_VECTOR.getJSONArray("faces").getJSONArray(0).toFace())
            val psnrDb = refiner.refineFaces(capture, coarseOutput, pythonFaces).computePsnr(expected)
            val coarsePsnrDb = coarseOutput.computePsnr(expected)
            println("still against Python: %.1f dB (%.1f dB before refinement)".formatInvariant(psnrDb, coarsePsnrDb))
            assertTrue(psnrDb > coarsePsnrDb + 6)
        }
    }

    @Test
    fun stillIsRestoredIfNoAcceleratorCanRunTheFaceModel() {
        val faceModelSha256 = GoldenData(TOLED_PANEL.faceModel!!.files).modelSha256
        val accelerator =
            Accelerator("CPU") { goldenData ->
                check(goldenData.modelSha256 != faceModelSha256) { "unsupported model" }
                cpu.loadNetwork(goldenData)
            }
        val result = restoreSelfie(accelerator)
        assertEquals(0, result.faceCount)
        assertTrue(result.restored.computePsnr(SELFIE_VECTOR.loadImage("coarse_output")) > 60)
    }

    @Test
    fun simulatedPreviewHasThePsnrOfPython() = withSimulatedPreview { pipeline, _ ->
        val clean = SELFIE_VECTOR.loadImage("clean").downsampleTo(TOLED_PANEL.previewModel.size)
        // The noise samples differ from Python's, so only the PSNRs can be compared.
        val capturePsnrDb = clean.computePsnr(pipeline.restorer.capture)
        val restoredPsnrDb = clean.computePsnr(pipeline.restorer.restored)
        assertEquals(SELFIE_VECTOR.getDouble("preview_capture_psnr_db"), capturePsnrDb, 0.1)
        assertEquals(SELFIE_VECTOR.getDouble("preview_restored_psnr_db"), restoredPsnrDb, 0.1)
    }

    @Test
    fun simulatedPreviewVariesItsNoiseWithoutAllocatingImages() = withSimulatedPreview { pipeline, frame ->
        val frameCount = 4
        val firstCapture = pipeline.restorer.capture.rgb.clone()
        val threadBean = ManagementFactory.getThreadMXBean() as ThreadMXBean
        val initialBytes = threadBean.currentThreadAllocatedBytes
        repeat(frameCount) { pipeline.processFrame(frame) }
        val bytesPerFrame = (threadBean.currentThreadAllocatedBytes - initialBytes) / frameCount
        println("allocation for each simulated frame: $bytesPerFrame bytes")
        assertTrue(bytesPerFrame < 1000)
        assertFalse("the noise is identical in two frames", firstCapture.contentEquals(pipeline.restorer.capture.rgb))
    }
}
