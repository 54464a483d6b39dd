package org.underglass.demo.core.inference

import org.underglass.demo.core.face.FaceDetector
import org.underglass.demo.core.face.FaceRefiner
import org.underglass.demo.core.image.RgbImage
import org.underglass.demo.core.image.YuvConverter
import org.underglass.demo.core.image.YuvFrame

/**
 * Loads networks and closes them together. Use it on one thread, as the GPU delegate requires.
 *
 * @param selector Selects the accelerator for each model.
 * @param onAcceleratorSelected Receives each model with the decisions on its accelerators.
 */
class NetworkLoader(
    private val selector: AcceleratorSelector,
    private val onAcceleratorSelected: (BundledModel, List<AcceleratorStatus>) -> Unit,
) : AutoCloseable {
    private val openNetworks = mutableListOf<Network>()

    /**
     * Returns [model] loaded on the first accelerator that passes validation.
     *
     * @throws IllegalStateException If every accelerator is rejected.
     */
    fun loadNetwork(model: BundledModel): Network {
        val selection = selectAccelerator(model)
        return selection.network ?: error("no accelerator can run model $model: ${selection.statuses.last().reason}")
    }

    /** Returns [model] loaded on the first accelerator that passes validation, or null if all are rejected. */
    fun loadNetworkOrNull(model: BundledModel): Network? = selectAccelerator(model).network

    /** Takes ownership of [network], so that [close] closes it, and returns it. */
    fun registerNetwork(network: Network): Network {
        openNetworks += network
        return network
    }

    override fun close() {
        openNetworks.forEach(Network::close)
        openNetworks.clear()
    }

    private fun selectAccelerator(model: BundledModel): AcceleratorSelection {
        val selection = selector.selectAccelerator(GoldenData(model.files))
        if (selection.network != null) registerNetwork(selection.network)
        onAcceleratorSelected(model, selection.statuses)
        return selection
    }
}

/**
 * Converts camera frames to the preview model's size and restores them.
 *
 * @param mode The panel, and whether to simulate it.
 * @param loader Loads and owns the networks.
 * @throws IllegalStateException If no accelerator can run a required model.
 */
class PreviewPipeline(mode: CameraMode, loader: NetworkLoader) {
    private val panel = mode.panel
    private var converter: YuvConverter? = null

    /** Holds the last frame before and after restoration, and its timings. */
    val restorer =
        FrameRestorer(
            panel.previewModel.size,
            loader.loadNetwork(panel.previewModel),
            if (mode.isSimulated) loader.loadNetwork(panel.previewSimulator!!) else null,
        )

    /** Restores [frame], which may have any size, into the buffers of [restorer]. */
    fun processFrame(frame: YuvFrame) {
        if (converter?.sourceSize != frame.size) {
            converter = YuvConverter(frame.size, panel.previewModel.size, panel.encoding)
        }
        converter!!.convertFrame(frame, restorer.capture)
        restorer.restoreFrame()
    }
}

/**
 * A restored still. Its images are in the panel's encoding and the sensor's orientation, and the pipeline's next still
 * overwrites them.
 *
 * @property capture The degraded image, real or simulated.
 * @property restored The final output.
 * @property faceCount The number of faces that were refined.
 * @property restorationMs The inference time of the still model.
 * @property faceRefinementMs The time spent detecting and refining faces.
 */
class StillResult(
    val capture: RgbImage,
    val restored: RgbImage,
    val faceCount: Int,
    val restorationMs: Double,
    val faceRefinementMs: Double,
)

/**
 * Restores an image at the sensor's size and then refines its faces, as `underglass restore` does.
 *
 * @param mode The panel, and whether to simulate it.
 * @param loader Loads and owns the networks.
 * @param assets The root of the app's assets, which holds the face detection models.
 * @param threadCount The number of CPU threads for face detection.
 * @throws IllegalStateException If no accelerator can run a required model. The face model is optional.
 */
class StillPipeline(mode: CameraMode, loader: NetworkLoader, assets: FileSource, threadCount: Int) {
    private val panel = mode.panel
    private val restorer =
        FrameRestorer(
            panel.sensorSize,
            loader.loadNetwork(panel.stillModel),
            if (mode.isSimulated) loader.loadNetwork(panel.stillSimulator!!) else null,
        )

    /** Null if the panel has no face model or no accelerator can run it. Stills are then restored without it. */
    private val faceRefiner = panel.faceModel?.let(loader::loadNetworkOrNull)?.let(::FaceRefiner)
    private val faceDetector =
        faceRefiner?.let {
            FaceDetector(
                loader.registerNetwork(TfliteNetwork(assets.readFile("face_detector.tflite"), threadCount)),
                loader.registerNetwork(TfliteNetwork(assets.readFile("face_mesh.tflite"), threadCount)),
            )
        }

    /** Returns the restoration of [image], which must have the sensor's size and the panel's encoding. */
    fun restoreImage(image: RgbImage): StillResult {
        image.rgb.copyInto(restorer.capture.rgb)
        restorer.restoreFrame()

        val startNanos = System.nanoTime()
        val detectedFaces = faceDetector?.detectFaces(restorer.restored, panel.encoding).orEmpty()
        val faces = detectedFaces.filter { it.sideLength in FaceRefiner.SIDE_LENGTH_RANGE }
        val restored = faceRefiner?.refineFaces(restorer.capture, restorer.restored, faces) ?: restorer.restored
        val faceRefinementMs = (System.nanoTime() - startNanos) / 1e6
        return StillResult(restorer.capture, restored, faces.size, restorer.restorationNanos / 1e6, faceRefinementMs)
    }
}
