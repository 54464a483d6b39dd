package org.underglass.demo.core.face

import kotlin.math.hypot
import kotlin.math.min
import org.underglass.demo.core.image.RgbImage
import org.underglass.demo.core.inference.Network

/**
 * Restores each face of a frame a second time and blends it in. This is a port of `runtime/faces/refiner.py`.
 *
 * @param network The face network. Its inputs are the capture's crop, the coarse output's crop and the component boxes.
 */
class FaceRefiner(private val network: Network) {
    /**
     * Refines the faces of one frame.
     *
     * @param capture The degraded frame.
     * @param coarseOutput The frame network's restoration of [capture]. It is not modified.
     * @param faces The faces to refine, in frame coordinates.
     * @return A copy of [coarseOutput] with the refined faces blended in.
     */
    fun refineFaces(capture: RgbImage, coarseOutput: RgbImage, faces: List<Face>): RgbImage {
        val output = RgbImage(coarseOutput.size, coarseOutput.rgb.clone())
        val refinedCrop = ByteArray(FACE_CROP_SIZE * FACE_CROP_SIZE * 3)
        for (face in faces) {
            val crop = FaceCrop(face, coarseOutput.size)
            network.inputs[0].put(crop.extractPixels(capture).rgb)
            network.inputs[1].put(crop.extractPixels(coarseOutput).rgb)
            network.inputs[2].asFloatBuffer().put(crop.faceInCrop.computeComponentBoxes())
            network.runInference()
            network.outputs[0].get(refinedCrop)
            blendCrop(refinedCrop, face, crop, output)
        }
        return output
    }

    private fun blendCrop(refinedCrop: ByteArray, face: Face, crop: FaceCrop, output: RgbImage) {
        val (width, height) = output.size
        for (y in crop.top until min(crop.top + FACE_CROP_SIZE, height)) {
            for (x in crop.left until min(crop.left + FACE_CROP_SIZE, width)) {
                val distance = hypot(x + 0.5 - face.center.x, y + 0.5 - face.center.y) / face.sideLength
                val radialWeight = applySmoothstep((FADE_END - distance) / (FADE_END - FADE_START))
                val horizontalWeight = computeBorderWeight(x, crop.left, width)
                val verticalWeight = computeBorderWeight(y, crop.top, height)
                val weight = horizontalWeight * verticalWeight * radialWeight
                val cropOffset = crop.getCropOffset(x, y)
                for (channel in 0 until 3) {
                    val currentValue = output.getValue(x, y, channel)
                    val refinedValue = refinedCrop[cropOffset + channel].toInt() and 255
                    val blendedValue = Math.rint(currentValue + weight * (refinedValue - currentValue))
                    output.rgb[(y * width + x) * 3 + channel] = blendedValue.toInt().toByte()
                }
            }
        }
    }

    /** Returns a weight that falls to 0 at the crop's edges, except at an edge of the frame, which has no seam. */
    private fun computeBorderWeight(position: Int, cropStart: Int, frameLength: Int): Double {
        val cropEnd = cropStart + FACE_CROP_SIZE
        val distanceToStart = if (cropStart > 0) position + 0.5 - cropStart else BORDER_WIDTH
        val distanceToEnd = if (cropEnd < frameLength) cropEnd - position - 0.5 else BORDER_WIDTH
        return applySmoothstep(min(distanceToStart, distanceToEnd) / BORDER_WIDTH)
    }

    private fun applySmoothstep(value: Double): Double {
        val clamped = value.coerceIn(0.0, 1.0)
        return clamped * clamped * (3 - 2 * clamped)
    }

    companion object {
        /** The range of [Face.sideLength], in pixels, in which the face network improves on the coarse output. */
        val SIDE_LENGTH_RANGE = 144.0..832.0

        // The blend weight falls from 1 to 0 between these distances from the center, as fractions of the side length.
        private const val FADE_START = 0.42
        private const val FADE_END = 0.62

        /** The width in pixels of the fade at the crop's edges. */
        private const val BORDER_WIDTH = 40.0
    }
}
