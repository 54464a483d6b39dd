package org.underglass.demo.ui

import android.graphics.BitmapFactory
import android.hardware.camera2.CameraMetadata
import android.hardware.camera2.CaptureRequest
import org.junit.After
import org.junit.Assert.assertEquals
import org.junit.Assert.assertNull
import org.junit.Assert.assertTrue
import org.junit.Test
import org.junit.runner.RunWith
import org.robolectric.Robolectric
import org.robolectric.android.controller.ActivityController
import org.robolectric.annotation.GraphicsMode
import org.underglass.demo.FakeCaptureSession
import org.underglass.demo.FakeDevice
import org.underglass.demo.TfliteRobolectricRunner
import org.underglass.demo.core.PlaneBuffer
import org.underglass.demo.core.SELFIE_VECTOR
import org.underglass.demo.core.computeMaxError
import org.underglass.demo.core.convertToRgb
import org.underglass.demo.core.loadFrame
import org.underglass.demo.media.toRgbImage

/** Tests the calibration screen with a fake camera and gallery. */
@RunWith(TfliteRobolectricRunner::class)
@GraphicsMode(GraphicsMode.Mode.NATIVE)
class CalibrationActivityTest {
    private lateinit var device: FakeDevice
    private lateinit var controller: ActivityController<CalibrationActivity>
    private val activity
        get() = controller.get()

    private fun launchActivity(fakeDevice: FakeDevice = FakeDevice()) {
        device = fakeDevice
        controller = Robolectric.buildActivity(CalibrationActivity::class.java).setup()
        device.waitUntilIdle()
    }

    @After
    fun destroyActivity() {
        controller.pause().stop().destroy()
        device.waitUntilIdle()
        device.gallery.deleteFiles()
    }

    /** Returns the selfie's planes with the luma halved, as a substitute for a capture through a panel. */
    private fun loadDimmedPlanes(): List<PlaneBuffer> {
        val planes = device.loadSelfiePlanes()
        val luma = planes[0].buffer.array()
        for (index in luma.indices) luma[index] = ((luma[index].toInt() and 255) / 2).toByte()
        return planes
    }

    private fun processFrame(planes: List<PlaneBuffer>, isExposureLocked: Boolean = true) {
        device.sendFrame(planes, isExposureLocked)
        device.waitUntilIdle()
    }

    private fun captureImage(buttonText: String, planes: List<PlaneBuffer>) {
        activity.clickButton(buttonText)
        device.waitUntilIdle(advanceSeconds = 2)
        processFrame(planes)
    }

    private fun assertLocksRequested(expected: Boolean) {
        assertEquals(expected, device.getRequestedValue(CaptureRequest.CONTROL_AE_LOCK))
        assertEquals(expected, device.getRequestedValue(CaptureRequest.CONTROL_AWB_LOCK))
    }

    @Test
    fun requestsAnUncroppedStreamWithMinimalProcessing() {
        launchActivity()
        activity.assertTextShown("2048x1536")
        val noiseReductionMode = device.getRequestedValue(CaptureRequest.NOISE_REDUCTION_MODE)
        assertEquals(CameraMetadata.NOISE_REDUCTION_MODE_OFF, noiseReductionMode)
        assertEquals(CameraMetadata.EDGE_MODE_OFF, device.getRequestedValue(CaptureRequest.EDGE_MODE))
        // The sRGB value 0.51 is a linear intensity of 0.22.
        val midGrayPoint = device.getRequestedValue(CaptureRequest.TONEMAP_CURVE)!!.getPoint(0, 32)
        assertEquals(0.22f, midGrayPoint.x, 0.01f)
        assertEquals(0.51f, midGrayPoint.y, 0.01f)
    }

    @Test
    fun pairIsCapturedUnderOneLockAndSavedLosslessly() {
        launchActivity()
        // Only the first frame with the locks engaged is undimmed, and it must become the reference.
        activity.clickButton("1. Capture")
        processFrame(loadDimmedPlanes())
        assertLocksRequested(false)
        device.waitUntilIdle(advanceSeconds = 2)
        assertLocksRequested(true)
        processFrame(loadDimmedPlanes(), isExposureLocked = false)
        activity.assertTextShown("Do not touch")
        processFrame(device.loadSelfiePlanes())
        processFrame(loadDimmedPlanes())
        activity.assertTextShown("Put the panel in front")
        activity.saveScreenshot("calibration")

        captureImage("2. Capture", loadDimmedPlanes())
        activity.assertTextShown("Saved pair 1")
        assertLocksRequested(false)
        val autofocusTriggers = FakeCaptureSession.singleRequests.map { it[CaptureRequest.CONTROL_AF_TRIGGER] }
        assertEquals(1, autofocusTriggers.count { it == CameraMetadata.CONTROL_AF_TRIGGER_START })

        val (referenceFile, captureFile) = device.gallery.publishedFiles
        assertTrue(referenceFile.path.matches(Regex(".*/Pictures/Underglass/pairs-2048x1536/HQ/[\\d-]+.png")))
        assertEquals(referenceFile.path.replace("/HQ/", "/LQ/"), captureFile.path)
        val undimmed = SELFIE_VECTOR.loadFrame().convertToRgb()
        assertEquals(0, BitmapFactory.decodeFile(referenceFile.path).toRgbImage().computeMaxError(undimmed))
        assertTrue(BitmapFactory.decodeFile(captureFile.path).toRgbImage().computeMaxError(undimmed) > 100)
    }

    @Test
    fun unsupportedControlsAreReportedAndNotRequested() {
        launchActivity(FakeDevice(supportsAllControls = false))
        activity.assertTextShown("cannot disable noise reduction, or disable sharpening, or use a fixed tone curve")
        assertNull(device.getRequestedValue(CaptureRequest.NOISE_REDUCTION_MODE))
        captureImage("1. Capture", device.loadSelfiePlanes())
        activity.assertTextShown("Put the panel in front")
        assertTrue("autofocus was triggered on a fixed-focus lens", FakeCaptureSession.singleRequests.isEmpty())
    }

    @Test
    fun incompletePairIsNeverSaved() {
        launchActivity(FakeDevice(supportsAllControls = false))
        captureImage("1. Capture", device.loadSelfiePlanes())
        controller.pause().resume()
        device.waitUntilIdle()
        activity.assertTextShown("released its locks")

        device.gallery.remainingCapacity = 1
        captureImage("1. Capture", device.loadSelfiePlanes())
        captureImage("2. Capture", loadDimmedPlanes())
        activity.assertTextShown("Saving the pair failed: No space left")
        activity.saveScreenshot("calibration-limited")
        assertEquals(emptyList<String>(), device.gallery.entryPaths)
    }
}
