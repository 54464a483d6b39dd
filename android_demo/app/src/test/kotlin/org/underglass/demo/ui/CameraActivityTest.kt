package org.underglass.demo.ui

import android.app.Activity
import android.content.Intent
import android.content.pm.PackageManager
import android.graphics.Bitmap
import android.graphics.BitmapFactory
import android.graphics.Matrix
import android.hardware.camera2.CameraMetadata
import android.hardware.camera2.CaptureRequest
import android.net.Uri
import android.provider.Settings
import android.view.MotionEvent
import java.io.File
import java.util.concurrent.CountDownLatch
import org.junit.After
import org.junit.Assert.assertEquals
import org.junit.Assert.assertFalse
import org.junit.Assert.assertNull
import org.junit.Assert.assertTrue
import org.junit.Test
import org.junit.runner.RunWith
import org.robolectric.Robolectric
import org.robolectric.RuntimeEnvironment
import org.robolectric.Shadows.shadowOf
import org.robolectric.android.controller.ActivityController
import org.robolectric.annotation.GraphicsMode
import org.robolectric.shadows.ShadowPopupMenu
import org.underglass.demo.FakeDevice
import org.underglass.demo.TfliteRobolectricRunner
import org.underglass.demo.app
import org.underglass.demo.core.SELFIE_VECTOR
import org.underglass.demo.core.VECTORS_DIRECTORY
import org.underglass.demo.core.computePsnr
import org.underglass.demo.core.image.Encoding
import org.underglass.demo.core.image.RgbImage
import org.underglass.demo.core.image.Size
import org.underglass.demo.core.image.downsampleTo
import org.underglass.demo.core.loadImage
import org.underglass.demo.media.imageSize
import org.underglass.demo.media.toBitmap
import org.underglass.demo.media.toRgbImage

/**
 * Tests the main screen with a fake camera and gallery, and the real models.
 *
 * Every launch validates five models, which takes seconds, so related scenarios share a launch.
 */
@RunWith(TfliteRobolectricRunner::class)
@GraphicsMode(GraphicsMode.Mode.NATIVE)
class CameraActivityTest {
    private lateinit var device: FakeDevice
    private lateinit var controller: ActivityController<CameraActivity>
    private val activity
        get() = controller.get()

    private val visibleCompareView
        get() = activity.window.decorView.listVisibleViews().filterIsInstance<CompareView>().single()

    /** The part of the upright test scene that the panel's 2048x1024 sensor covers. */
    private val uprightScene by lazy {
        val fullScene = BitmapFactory.decodeFile(File(VECTORS_DIRECTORY, "upright.jpg").path)
        Bitmap.createBitmap(fullScene, 256, 0, 1024, 2048)
    }

    private fun launchActivity(fakeDevice: FakeDevice = FakeDevice()) {
        device = fakeDevice
        controller = Robolectric.buildActivity(CameraActivity::class.java).setup()
        device.waitUntilIdle()
    }

    @After
    fun destroyActivity() {
        if (!::controller.isInitialized) return
        controller.pause().stop().destroy()
        device.waitUntilIdle()
        assertFalse(device.isStreaming)
        device.gallery.deleteFiles()
    }

    private fun processFrame() {
        device.sendFrame()
        device.waitUntilIdle()
    }

    private fun clickAndWait(buttonText: String) {
        activity.clickButton(buttonText)
        device.waitUntilIdle()
    }

    private fun importVectorFile(fileName: String) {
        clickAndWait("Import")
        val pickerIntent = shadowOf(activity).nextStartedActivityForResult.intent
        val resultIntent = Intent().setData(Uri.fromFile(File(VECTORS_DIRECTORY, fileName)))
        shadowOf(activity).receiveResult(pickerIntent, Activity.RESULT_OK, resultIntent)
        device.waitUntilIdle()
    }

    private fun loadLastSavedImage() = BitmapFactory.decodeFile(device.gallery.publishedFiles.last().path)

    /** Drags the divider to [x], and returns the 1:2 image area at the center of the view. */
    private fun renderWithDividerAt(x: Float): Bitmap {
        visibleCompareView.dispatchTouchEvent(MotionEvent.obtain(0, 0, MotionEvent.ACTION_DOWN, x, 0f, 0))
        val bitmap = visibleCompareView.renderToBitmap()
        val imageWidth = bitmap.height / 2
        return Bitmap.createBitmap(bitmap, (bitmap.width - imageWidth) / 2, 0, imageWidth, bitmap.height)
    }

    /** Returns the PSNR at thumbnail size, which compares the content of bitmaps of different sizes. */
    private fun computeThumbnailPsnr(expected: Bitmap, actual: Bitmap): Double {
        val thumbnailSize = Size(16, 32)
        val expectedThumbnail = expected.toRgbImage().downsampleTo(thumbnailSize)
        return expectedThumbnail.computePsnr(actual.toRgbImage().downsampleTo(thumbnailSize))
    }

    private fun assertLastSavedImageShowsScene() {
        val psnrDb = computeThumbnailPsnr(uprightScene, loadLastSavedImage())
        assertTrue("PSNR is $psnrDb dB", psnrDb > 30)
    }

    private fun computeDisplayedStillPsnr(expected: RgbImage): Double =
        expected.computePsnr(visibleCompareView.stillBitmaps!!.after.toRgbImage())

    @Test
    fun simulatedPreviewIsMirroredAndRestored() {
        launchActivity()
        activity.assertTextShown("SIMULATED: .* toled")
        assertNull(
            "simulation must keep the camera's default processing",
            device.getRequestedValue(CaptureRequest.NOISE_REDUCTION_MODE),
        )
        processFrame()
        Thread.sleep(500) // One averaging interval of the frame rate meter.
        processFrame()
        activity.assertTextShown("[\\d.]+ fps · preview \\d+ ms on CPU · dmnet \\d+ ms on CPU")
        activity.saveScreenshot("viewfinder")

        val horizontalFlip = Matrix().apply { setScale(-1f, 1f) }
        val mirroredScene = Bitmap.createBitmap(uprightScene, 0, 0, 1024, 2048, horizontalFlip, false)
        val beforePsnrDb = computeThumbnailPsnr(mirroredScene, renderWithDividerAt(9999f))
        val afterPsnrDb = computeThumbnailPsnr(mirroredScene, renderWithDividerAt(0f))
        assertTrue("PSNR after restoration is $afterPsnrDb dB", afterPsnrDb > 24)
        assertTrue("PSNR fell from $beforePsnrDb to $afterPsnrDb dB", afterPsnrDb > beforePsnrDb)
    }

    @Test
    fun menusShowAcceleratorStatusesAndOpenCalibration() {
        launchActivity()
        clickAndWait("On CPU")
        val dialog = getLatestAlertDialog()
        val message = shadowOf(dialog).message.toString()
        val expectedSubstrings =
            listOf(
                "NPU rejected: this build has no Qualcomm",
                "GPU rejected: ",
                "CPU in use: output ",
                "dgformer 512x512",
            )
        for (expected in expectedSubstrings) assertTrue(message, expected in message)
        dialog.window!!.decorView.saveScreenshot("accelerators")
        dialog.dismiss()

        clickAndWait("More")
        val menu = ShadowPopupMenu.getLatestPopupMenu().menu
        shadowOf(activity).clearNextStartedActivities()
        menu.performIdentifierAction(menu.getItem(0).itemId, 0)
        assertEquals(CalibrationActivity::class.java.name, shadowOf(activity).nextStartedActivity.component!!.className)
    }

    @Test
    fun capturedStillIsRestoredAndSavedUpright() {
        launchActivity()
        clickAndWait("Take photo")
        processFrame()
        assertFalse(device.isStreaming)
        activity.assertTextShown("photo \\d+ ms on CPU · 1 face in \\d+ ms\nSaved to Pictures/Underglass")
        activity.saveScreenshot("still")
        assertTrue(device.gallery.entryPaths.single().matches(Regex("Pictures/Underglass/[\\d-]+-simulated.jpg")))
        assertEquals(Size(1024, 2048), loadLastSavedImage().imageSize)
        assertLastSavedImageShowsScene()
    }

    @Test
    fun importedPhotoIsSimulatedAndImportErrorsAreReported() {
        launchActivity()
        device.gallery.remainingCapacity = 1
        importVectorFile("upright.jpg")
        activity.assertTextShown("1 face")
        assertLastSavedImageShowsScene()

        importVectorFile("upright.jpg")
        activity.assertTextShown("Saving failed: No space left")
        assertEquals(1, device.gallery.entryPaths.size)

        clickAndWait("Back to camera")
        assertTrue(device.isStreaming)
        importVectorFile("vectors.json")
        activity.assertTextShown("Restoration failed: the file is not in an image format")
        assertTrue(device.isStreaming)
    }

    @Test
    fun physicalPanelModePersistsAndRestoresImportedCaptures() {
        launchActivity()
        clickAndWait("Simulate")
        val modeDialog = shadowOf(getLatestAlertDialog())
        modeDialog.clickOnItem(modeDialog.items.indexOf("This camera is under toled"))
        device.waitUntilIdle()
        controller.recreate()
        device.waitUntilIdle()
        activity.assertTextShown("Panel: toled")
        activity.assertTextShown("calibrated at 2048x1024, which this camera does not support. Its 2048x1536 frames")
        val noiseReductionMode = device.getRequestedValue(CaptureRequest.NOISE_REDUCTION_MODE)
        assertEquals(CameraMetadata.NOISE_REDUCTION_MODE_OFF, noiseReductionMode)

        importVectorFile("upright.jpg")
        activity.assertTextShown("image size 1536x2048 does not have the aspect ratio of the 2048x1024 .* toled")

        val expected = SELFIE_VECTOR.loadImage("restored").toBitmap(Encoding.LINEAR).toRgbImage()
        importVectorFile("capture.png")
        assertTrue(computeDisplayedStillPsnr(expected) > 50)
        assertFalse("simulated" in device.gallery.entryPaths.single())
        importVectorFile("capture-srgb.png")
        assertTrue(computeDisplayedStillPsnr(expected) > 38)

        RuntimeEnvironment.setQualifiers("+land")
        controller.configurationChange()
        device.waitUntilIdle()
        activity.saveScreenshot("landscape")
    }

    @Test
    fun recoversFromADeniedPermissionAndFromPauses() {
        launchActivity(FakeDevice(hasCameraPermission = false))
        val request = shadowOf(activity).lastRequestedPermission
        val grantResults = intArrayOf(PackageManager.PERMISSION_DENIED)
        activity.onRequestPermissionsResult(request.requestCode, request.requestedPermissions, grantResults)
        device.waitUntilIdle()
        activity.assertTextShown("no permission to use the camera")
        activity.saveScreenshot("denied")
        assertFalse(device.isStreaming)
        assertFalse(activity.findButton("Take photo").isEnabled)
        assertTrue(activity.findButton("Import").isEnabled)
        clickAndWait("Allow the camera")
        assertEquals(Settings.ACTION_APPLICATION_DETAILS_SETTINGS, shadowOf(activity).nextStartedActivity.action)

        device.grantCameraPermission()
        // The callback of the first open request arrives only after that connection has been closed.
        controller.pause().resume().pause().resume()
        device.waitUntilIdle()
        processFrame()

        clickAndWait("Take photo")
        controller.pause()
        device.waitUntilIdle()
        assertFalse(device.isStreaming)
        controller.resume()
        device.waitUntilIdle()
        processFrame()
        assertTrue("the pause did not cancel the pending still", device.gallery.entryPaths.isEmpty())
    }

    @Test
    fun reportsADisconnectedOrMissingCamera() {
        launchActivity()
        processFrame()
        device.cameraManager.triggerDisconnect()
        device.waitUntilIdle()
        activity.assertTextShown("The camera is not available: it was disconnected")
        activity.saveScreenshot("disconnected")
        assertFalse(device.isStreaming)
        clickAndWait("Try again")
        assertTrue(activity.findButton("Take photo").isEnabled)

        controller.pause()
        device.cameraManager.removeCamera(FakeDevice.FRONT_CAMERA_ID)
        controller.resume()
        device.waitUntilIdle()
        activity.assertTextShown("this device has no front camera")
    }

    @Test
    fun busyPreviewThreadQueuesAtMostOneFrame() {
        launchActivity()
        val previewThreadLatch = CountDownLatch(1)
        device.app.previewHandler.post(previewThreadLatch::await)
        val planes = device.loadSelfiePlanes()
        // Each call also asserts that the image is returned to the camera.
        repeat(5) { device.sendFrame(planes) }
        val queueDump = StringBuilder()
        device.app.previewHandler.dump(queueDump::appendLine, "")
        previewThreadLatch.countDown()
        assertEquals("$queueDump", 1, queueDump.lines().count { "BaseCameraActivity" in it })
    }
}
