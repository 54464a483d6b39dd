package org.underglass.demo.camera

import android.graphics.Bitmap
import android.net.Uri
import java.io.File
import java.util.concurrent.atomic.AtomicReference
import org.underglass.demo.App
import org.underglass.demo.INFERENCE_THREAD_COUNT
import org.underglass.demo.core.benchmark.FrameRateMeter
import org.underglass.demo.core.image.Orientation
import org.underglass.demo.core.image.RgbImage
import org.underglass.demo.core.image.YuvConverter
import org.underglass.demo.core.image.YuvFrame
import org.underglass.demo.core.inference.AcceleratorSelector
import org.underglass.demo.core.inference.AcceleratorStatus
import org.underglass.demo.core.inference.BundledModel
import org.underglass.demo.core.inference.CameraMode
import org.underglass.demo.core.inference.NetworkLoader
import org.underglass.demo.core.inference.PreviewPipeline
import org.underglass.demo.core.inference.StillPipeline
import org.underglass.demo.core.util.TripleBuffer
import org.underglass.demo.core.util.formatRootCause
import org.underglass.demo.device.createAccelerators
import org.underglass.demo.media.BitmapPair
import org.underglass.demo.media.GalleryWriter
import org.underglass.demo.media.ImageImporter
import org.underglass.demo.media.StillInput
import org.underglass.demo.media.applyOrientation
import org.underglass.demo.media.setImage
import org.underglass.demo.media.toBitmap

/** A view that displays preview frames. Both members may be used on any thread. */
interface PreviewTarget {
    /** The source of the frames, or null if there is none. */
    var previewFrames: TripleBuffer<BitmapPair>?

    /** Schedules a redraw with the newest frame of [previewFrames]. */
    fun requestRedraw()
}

/**
 * A restored still, ready for display.
 *
 * @property bitmaps The capture and its restoration, in the sensor's orientation.
 * @property orientation The transform that makes them upright.
 * @property faceCount The number of faces that were refined.
 * @property restorationMs The inference time of the still model.
 * @property faceRefinementMs The time spent detecting and refining faces.
 */
class RestoredStill(
    val bitmaps: BitmapPair,
    val orientation: Orientation,
    val faceCount: Int,
    val restorationMs: Double,
    val faceRefinementMs: Double,
)

/**
 * Runs the preview pipeline of one mode on the preview thread, and its still pipeline on the still thread.
 *
 * @param app Provides the threads and the bundled models.
 * @param mode The panel, and whether to simulate it.
 * @param previewTarget Displays the preview frames.
 * @param listener Receives events on the two threads, until [close] is called.
 */
class CameraPipelineController(
    private val app: App,
    private val mode: CameraMode,
    private val previewTarget: PreviewTarget,
    listener: Listener,
) {
    /** The events of both pipelines. */
    interface Listener {
        /** Accelerator selection for [model] has finished, with one of [statuses] for each accelerator considered. */
        fun onAcceleratorSelected(model: BundledModel, statuses: List<AcceleratorStatus>)

        /** The preview pipeline is ready for frames. */
        fun onPreviewReady()

        /** The still pipeline is ready for captures. */
        fun onStillPipelineReady()

        /** Reports the preview's [framesPerSecond], mean [restorationMs] and mean [simulationMs], twice a second. */
        fun onPreviewStatistics(framesPerSecond: Double, restorationMs: Double, simulationMs: Double)

        /** The frame for a requested still has arrived, so the camera is no longer needed. */
        fun onStillCaptured()

        /** [still] has been restored and is about to be saved. */
        fun onStillRestored(still: RestoredStill)

        /** Saving [still] has succeeded or failed, as [statusMessage] tells the user. */
        fun onSaveFinished(still: RestoredStill, statusMessage: String)

        /** One still could not be imported or restored, for [reason]. The mode remains usable. */
        fun onStillFailed(reason: String)

        /** A pipeline has failed for [reason], and the mode is no longer usable. */
        fun onPipelineFailed(reason: String)
    }

    /** Null once the controller is closed. */
    @Volatile private var listener: Listener? = listener
    private val panel = mode.panel

    // Android clears the code cache when the app or the system is updated, so a driver that crashed is then retried.
    private val acceleratorSelector by lazy {
        val accelerators = createAccelerators(app, INFERENCE_THREAD_COUNT, app.codeCacheDir)
        AcceleratorSelector(accelerators, File(app.codeCacheDir, "attempts"))
    }
    private val previewLoader = lazy { createNetworkLoader() }
    private val stillLoader = lazy { createNetworkLoader() }
    private val stillPipeline = lazy {
        StillPipeline(mode, stillLoader.value, app.catalog.assets, INFERENCE_THREAD_COUNT)
    }
    private var previewState: PreviewState? = null

    /** The display orientation of the still that is waiting for a frame, or null if none is. */
    private val pendingStillOrientation = AtomicReference<Orientation?>()

    /** The objects that the preview thread owns. */
    private inner class PreviewState {
        val pipeline = PreviewPipeline(mode, previewLoader.value)
        val frames = TripleBuffer { BitmapPair(panel.previewModel.size) }
        val argbBuffer = IntArray(panel.previewModel.size.pixelCount)
        val meter = FrameRateMeter()
    }

    /** Loads both pipelines asynchronously. With [retryCrashedAccelerators], no accelerator is skipped for a crash. */
    fun startPipelines(retryCrashedAccelerators: Boolean) {
        app.previewHandler.post {
            runIfOpen(Listener::onPipelineFailed) {
                if (retryCrashedAccelerators) acceleratorSelector.clearCrashMarkers()
                val state = PreviewState()
                previewTarget.previewFrames = state.frames
                previewState = state
                listener?.onPreviewReady()
                app.stillHandler.post(::loadStillPipeline)
            }
        }
    }

    /** Restores [frame] for the preview, or as a still if one was requested. Call it on the preview thread. */
    fun processFrame(frame: YuvFrame) {
        runIfOpen(Listener::onPipelineFailed) {
            val state = previewState ?: return
            val stillOrientation = pendingStillOrientation.getAndSet(null)
            if (stillOrientation != null) captureStill(frame, stillOrientation) else updatePreview(frame, state)
        }
    }

    /** Restores the next frame at the sensor's size, and saves it with [orientation] applied. */
    fun requestStill(orientation: Orientation) = pendingStillOrientation.set(orientation)

    /** Resets the frame rate and cancels a still that is waiting for a frame. Returns true if one was cancelled. */
    fun handleStreamEnd(): Boolean {
        app.previewHandler.post { previewState?.meter?.resetInterval() }
        return pendingStillOrientation.getAndSet(null) != null
    }

    /** Restores and saves the image file at [uri], asynchronously. */
    fun importImage(uri: Uri) = processStill { ImageImporter(app.contentResolver, uri, mode).readImage() }

    /** Stops the events, and closes each pipeline's networks on its own thread. */
    fun close() {
        listener = null
        app.previewHandler.post {
            previewState = null
            previewTarget.previewFrames = null
            if (previewLoader.isInitialized()) previewLoader.value.close()
        }
        app.stillHandler.post { if (stillLoader.isInitialized()) stillLoader.value.close() }
    }

    private fun createNetworkLoader() =
        NetworkLoader(acceleratorSelector) { model, statuses -> listener?.onAcceleratorSelected(model, statuses) }

    private fun loadStillPipeline() {
        runIfOpen(Listener::onPipelineFailed) {
            stillPipeline.value // The first access loads the networks.
            listener?.onStillPipelineReady()
        }
    }

    private fun updatePreview(frame: YuvFrame, state: PreviewState) {
        state.pipeline.processFrame(frame)
        val restorer = state.pipeline.restorer
        val bitmaps = state.frames.writeBuffer
        bitmaps.before.setImage(restorer.capture, panel.encoding, state.argbBuffer)
        bitmaps.after.setImage(restorer.restored, panel.encoding, state.argbBuffer)
        state.frames.publishBuffer()
        previewTarget.requestRedraw()

        val meter = state.meter
        val hasNewAverages = meter.recordFrame(System.nanoTime(), restorer.restorationNanos, restorer.simulationNanos)
        if (hasNewAverages) {
            listener?.onPreviewStatistics(meter.framesPerSecond, meter.restorationMs, meter.simulationMs)
        }
    }

    private fun captureStill(frame: YuvFrame, orientation: Orientation) {
        listener?.onStillCaptured()
        val image = RgbImage(panel.sensorSize)
        YuvConverter(frame.size, image.size, panel.encoding).convertFrame(frame, image)
        processStill { StillInput(image, orientation) }
    }

    /** Calls [readInput] on the still thread, then restores, reports and saves its image. */
    private fun processStill(readInput: () -> StillInput) {
        app.stillHandler.post {
            runIfOpen(Listener::onStillFailed) {
                val input = readInput()
                val orientation = input.displayOrientation
                val result = stillPipeline.value.restoreImage(input.image)
                val bitmaps =
                    BitmapPair(result.capture.toBitmap(panel.encoding), result.restored.toBitmap(panel.encoding))
                val still =
                    RestoredStill(bitmaps, orientation, result.faceCount, result.restorationMs, result.faceRefinementMs)
                listener?.onStillRestored(still)
                val statusMessage = saveStill(bitmaps.after.applyOrientation(orientation))
                listener?.onSaveFinished(still, statusMessage)
            }
        }
    }

    /** Saves [bitmap] to the gallery, and returns the status message for the user. */
    private fun saveStill(bitmap: Bitmap): String =
        try {
            val suffix = if (mode.isSimulated) "-simulated.jpg" else ".jpg"
            val fileName = GalleryWriter.formatTimestamp() + suffix
            GalleryWriter(app.contentResolver).saveImages(fileName to bitmap)
            "Saved to ${GalleryWriter.OUTPUT_DIRECTORY}"
        } catch (error: Exception) {
            "Saving failed: ${error.formatRootCause()}"
        }

    /** Runs [block] unless the controller is closed, and passes the message of any failure to [reportError]. */
    private inline fun runIfOpen(reportError: Listener.(String) -> Unit, block: () -> Unit) {
        try {
            if (listener != null) block()
        } catch (error: Throwable) { // A very large image throws OutOfMemoryError, which is not an Exception.
            listener?.reportError(error.formatRootCause())
        }
    }
}
