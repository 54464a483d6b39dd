package org.underglass.demo.ui

import android.app.AlertDialog
import android.os.Bundle
import android.view.Gravity
import java.util.concurrent.atomic.AtomicReference
import org.underglass.demo.app
import org.underglass.demo.camera.CameraRequest
import org.underglass.demo.core.image.Encoding
import org.underglass.demo.core.image.RgbImage
import org.underglass.demo.core.image.Size
import org.underglass.demo.core.image.StreamSizes
import org.underglass.demo.core.image.YuvConverter
import org.underglass.demo.core.image.YuvFrame
import org.underglass.demo.core.util.TripleBuffer
import org.underglass.demo.core.util.formatRootCause
import org.underglass.demo.media.BitmapPair
import org.underglass.demo.media.GalleryWriter
import org.underglass.demo.media.setImage
import org.underglass.demo.media.toBitmap

/**
 * Captures the image pairs that `underglass calibrate` and `underglass adapt` read.
 *
 * A pair is a reference without the panel and a capture through it, with the same exposure, white balance and focus.
 * The reference is taken first, because it is the brighter image and must not clip.
 */
class CalibrationActivity : BaseCameraActivity("Without the panel", "Live") {
    /** One image of a pair, at the stream's size and at the preview's size. */
    private class CapturedFrame(val fullImage: RgbImage, val previewImage: RgbImage)

    /** The preview thread's buffers for a stream of `streamSize`. */
    private class PreviewBuffers(streamSize: Size) {
        private val downsamplingFactor = maxOf(1, streamSize.width / MIN_PREVIEW_WIDTH)
        val image = RgbImage(Size(streamSize.width / downsamplingFactor, streamSize.height / downsamplingFactor))
        val converter = YuvConverter(streamSize, image.size, Encoding.SRGB)
        val argbBuffer = IntArray(image.size.pixelCount)
        val frames = TripleBuffer { BitmapPair(image.size) }
    }

    override var cameraRequest: CameraRequest? =
        CameraRequest(useMinimalProcessing = true, StreamSizes::selectForCalibration)
    private var previewBuffers: PreviewBuffers? = null

    /** The first image of the current pair, or null until it has been captured. */
    @Volatile private var reference: CapturedFrame? = null

    /** Identifies the capture in progress, so that the callbacks of a cancelled capture are ignored. */
    private var pendingCaptureToken: Any? = null

    /** Set to [pendingCaptureToken] after the shutter delay. The preview thread takes it at the next locked frame. */
    private val triggeredCaptureToken = AtomicReference<Any?>()
    private var savedPairCount = 0
    private var statusMessage = ""

    private val sizeButton by lazy { createButton(onClick = ::showSizeDialog) }
    private val warningLabel by lazy { createLabel(textSizeSp = 13f, color = WARNING_COLOR) }
    private val instructionLabel by lazy { createStatusLabel(textSizeSp = 15f) }
    private val statusLabel by lazy { createStatusLabel(textSizeSp = 13f) }
    private val discardButton by lazy { createButton("Discard") { updateState { resetPair(message = "") } } }
    private val captureButton by lazy { createButton(isPrimary = true, onClick = ::scheduleCapture) }

    override fun onCreate(savedInstanceState: Bundle?) {
        super.onCreate(savedInstanceState)
        val titleLabel = createLabel("Calibrate a panel", textSizeSp = 20f)
        titleLabel.gravity = Gravity.CENTER_VERTICAL
        setScreenContent(
            createColumn(
                createRow(titleLabel, sizeButton, wideView = titleLabel),
                warningLabel,
                previewContainer,
                instructionLabel,
                statusLabel,
                createRow(discardButton, captureButton, wideView = captureButton),
                expandingView = previewContainer,
            )
        )
    }

    override fun processFrame(frame: YuvFrame) {
        val previewImage = updatePreview(frame)
        if (!frame.isLocked) return
        val token = triggeredCaptureToken.getAndSet(null) ?: return
        val fullImage = RgbImage(frame.size)
        YuvConverter(frame.size, frame.size, Encoding.SRGB).convertFrame(frame, fullImage)
        val capturedFrame = CapturedFrame(fullImage, RgbImage(previewImage.size, previewImage.rgb.clone()))
        updateState { if (token === pendingCaptureToken) addToPair(capturedFrame) }
    }

    override fun onStreamEnded() {
        if (reference != null || pendingCaptureToken != null) {
            resetPair("The camera stopped, which released its locks. Capture the pair again.")
        }
    }

    override fun updateViews() {
        val hasReference = reference != null
        val isCapturing = pendingCaptureToken != null
        val isStreaming = streamInfo != null
        val unsupportedControls = streamInfo?.unsupportedControls.orEmpty()
        sizeButton.text = streamInfo?.size?.toString() ?: "Size"
        sizeButton.isEnabled = isStreaming && !hasReference && !isCapturing
        warningLabel.isVisible = unsupportedControls.isNotEmpty()
        warningLabel.text =
            "This camera cannot ${unsupportedControls.joinToString(", or ")}. Calibration will be less accurate."
        previewView.isDividerVisible = hasReference
        instructionLabel.text =
            when {
                isCapturing -> "Do not touch the device. Capturing in two seconds."
                hasReference ->
                    "Exposure, white balance and focus are locked. Put the panel in front, and move nothing else."
                else -> "Mount the device, remove the panel, and aim at a static scene."
            }
        statusLabel.text = statusMessage
        captureButton.text = if (hasReference) "2. Capture through the panel" else "1. Capture without the panel"
        captureButton.isEnabled = isStreaming && !isCapturing
        discardButton.isEnabled = hasReference || isCapturing
    }

    /** Shows [frame] beside the reference. Returns the downsampled frame, which the next call overwrites. */
    private fun updatePreview(frame: YuvFrame): RgbImage {
        val buffers = previewBuffers?.takeIf { it.converter.sourceSize == frame.size } ?: PreviewBuffers(frame.size)
        previewBuffers = buffers
        buffers.converter.convertFrame(frame, buffers.image)
        val bitmaps = buffers.frames.writeBuffer
        bitmaps.after.setImage(buffers.image, Encoding.SRGB, buffers.argbBuffer)
        reference?.let { bitmaps.before.setImage(it.previewImage, Encoding.SRGB, buffers.argbBuffer) }
        buffers.frames.publishBuffer()
        previewView.previewFrames = buffers.frames
        previewView.requestRedraw()
        return buffers.image
    }

    private fun scheduleCapture() = updateState {
        val token = Any()
        pendingCaptureToken = token
        previewContainer.postDelayed({ triggerCapture(token) }, SHUTTER_DELAY_MS)
    }

    private fun triggerCapture(token: Any) {
        if (token !== pendingCaptureToken) return
        // Locking only after the delay prevents metering on the user's hand.
        if (reference == null) camera.setLocked(true)
        triggeredCaptureToken.set(token)
    }

    private fun addToPair(frame: CapturedFrame) {
        pendingCaptureToken = null
        val referenceFrame = reference
        if (referenceFrame == null) {
            reference = frame
        } else {
            resetPair("Saving…")
            app.stillHandler.post { savePair(referenceFrame.fullImage, frame.fullImage) }
        }
    }

    private fun savePair(referenceImage: RgbImage, captureImage: RgbImage) {
        // All pairs of one panel must have the same size, so each size has its own directory.
        val directory = "pairs-${captureImage.size}"
        val fileName = "${GalleryWriter.formatTimestamp()}.png"
        try {
            GalleryWriter(contentResolver)
                .saveImages(
                    "$directory/HQ/$fileName" to referenceImage.toBitmap(Encoding.SRGB),
                    "$directory/LQ/$fileName" to captureImage.toBitmap(Encoding.SRGB),
                )
            updateState {
                savedPairCount += 1
                statusMessage =
                    "Saved pair $savedPairCount. Copy the pairs with\n" +
                        "adb pull /sdcard/${GalleryWriter.OUTPUT_DIRECTORY}/$directory"
            }
        } catch (error: Exception) {
            updateState { statusMessage = "Saving the pair failed: ${error.formatRootCause()}." }
        }
    }

    /** Discards the current pair, unlocks the camera, and shows [message]. */
    private fun resetPair(message: String) {
        pendingCaptureToken = null
        triggeredCaptureToken.set(null)
        reference = null
        statusMessage = message
        camera.setLocked(false)
    }

    private fun showSizeDialog() {
        val streamInfo = streamInfo ?: return
        val sizes = StreamSizes.filterUncropped(streamInfo.supportedSizes)
        val labels = sizes.map(Size::toString).toTypedArray()
        AlertDialog.Builder(this)
            .setTitle("Calibration image size")
            .setSingleChoiceItems(labels, sizes.indexOf(streamInfo.size)) { dialog, index ->
                dialog.dismiss()
                updateState { cameraRequest = CameraRequest(useMinimalProcessing = true) { sizes[index] } }
            }
            .show()
    }

    private companion object {
        /** The delay that lets the vibration from the tap decay. */
        const val SHUTTER_DELAY_MS = 2000L

        /** The preview is downsampled by the largest integer factor that leaves at least this width. */
        const val MIN_PREVIEW_WIDTH = 800
    }
}
