package org.underglass.demo.core.face

import kotlin.math.PI
import kotlin.math.abs
import kotlin.math.atan2
import kotlin.math.max
import org.underglass.demo.core.image.RgbImage
import org.underglass.demo.core.image.Size

/** The side in pixels of the square crop that the face network takes. */
const val FACE_CROP_SIZE = 512

/**
 * The position of a face in an image. This is a port of `imaging/face_alignment.py`.
 *
 * @property landmarks Five points: both eyes, the tip of the nose, and both corners of the mouth.
 */
class Face(val landmarks: List<Point>) {
    private val templateToImage = SimilarityTransform.fitPoints(TEMPLATE, landmarks)

    /** The scale and roll (in-plane rotation) relative to [TEMPLATE], as a complex number. */
    val pose = templateToImage.scaleRotation

    /** The side in pixels of the square in which the FFHQ face dataset would frame this face. */
    val sideLength = FACE_CROP_SIZE * pose.magnitude
    val center = templateToImage.transformPoint(TEMPLATE_CENTER)

    /** Returns 16 values: the left, top, right and bottom of a box around each eye, the nose and the mouth. */
    fun computeComponentBoxes(): FloatArray {
        val noseCenter = landmarks[2] - NOSE_TIP_OFFSET * pose
        val mouthCenter = landmarks.drop(3).computeCentroid()
        val boxCenters = listOf(landmarks[0], landmarks[1], noseCenter, mouthCenter)
        val areEyesHorizontal = abs(pose.x) >= abs(pose.y)
        val coordinates =
            boxCenters.zip(BOX_SIZES).flatMap { (boxCenter, boxSize) ->
                val orientedSize = if (areEyesHorizontal) boxSize else Point(boxSize.y, boxSize.x)
                val halfSize = orientedSize * (pose.magnitude / 2)
                val topLeft = boxCenter - halfSize
                val bottomRight = boxCenter + halfSize
                listOf(topLeft.x, topLeft.y, bottomRight.x, bottomRight.y)
            }
        return FloatArray(coordinates.size) { coordinates[it].toFloat() }
    }

    companion object {
        /** The landmarks of the average face in a 512x512 FFHQ image. */
        val TEMPLATE =
            listOf(Point(193.5, 243), Point(318.5, 243), Point(256, 309), Point(198.5, 371), Point(313.5, 371))
        private val TEMPLATE_CENTER = Point(256, 290)

        /** The tip of the nose relative to the center of its box, in template pixels. */
        private val NOSE_TIP_OFFSET = Point(0, 14)

        /** The width and height of each component box, in template pixels. */
        private val BOX_SIZES = listOf(Point(88, 64), Point(88, 64), Point(96, 96), Point(144, 80))
    }
}

/**
 * Returns the array offset of pixel ([x], [y]) of a square RGB image of side [squareSize], after the image is rotated
 * counterclockwise by [rot90Count] x 90 degrees. [rot90Count] must not be negative.
 */
internal fun getRotatedOffset(x: Int, y: Int, rot90Count: Int, squareSize: Int): Int {
    if (rot90Count == 0) return (y * squareSize + x) * 3
    return getRotatedOffset(y, squareSize - 1 - x, rot90Count - 1, squareSize)
}

/**
 * The square crop of a frame around a face, rotated upright by a multiple of 90 degrees.
 *
 * Any other angle, or scaling, would interpolate the pixels and blur the detail that is to be restored.
 *
 * @param face The face, in frame coordinates.
 * @param frameSize The size of the frame.
 */
class FaceCrop(face: Face, frameSize: Size) {
    /** The crop's first column in the frame. */
    val left = computeCropStart(face.center.x, frameSize.width)

    /** The crop's first row in the frame. */
    val top = computeCropStart(face.center.y, frameSize.height)

    /** The number of counterclockwise 90-degree rotations that make the face upright, in 0..3. */
    val rot90Count = Math.rint(atan2(face.pose.y, face.pose.x) / (PI / 2)).toInt().mod(4)

    /** The face in crop coordinates. */
    val faceInCrop = Face(face.landmarks.map { (it - Point(left, top)).rotateClockwise(-rot90Count, FACE_CROP_SIZE) })

    /** Returns the offset in the crop's RGB array of the frame's pixel ([x], [y]). */
    fun getCropOffset(x: Int, y: Int): Int = getRotatedOffset(x - left, y - top, rot90Count, FACE_CROP_SIZE)

    /** Returns the upright crop of [frame], with symmetric padding where it extends past the frame. */
    fun extractPixels(frame: RgbImage): RgbImage {
        val crop = RgbImage(Size(FACE_CROP_SIZE, FACE_CROP_SIZE))
        val (width, height) = frame.size
        for (y in 0 until FACE_CROP_SIZE) {
            val sourceY = top + mirrorIndex(y, height - top)
            for (x in 0 until FACE_CROP_SIZE) {
                val sourceX = left + mirrorIndex(x, width - left)
                val sourceOffset = (sourceY * width + sourceX) * 3
                System.arraycopy(frame.rgb, sourceOffset, crop.rgb, getCropOffset(left + x, top + y), 3)
            }
        }
        return crop
    }

    private fun mirrorIndex(index: Int, length: Int): Int {
        val period = 2 * length
        val phase = index % period
        return if (phase < length) phase else period - 1 - phase
    }

    private fun computeCropStart(faceCenter: Double, frameLength: Int): Int {
        val maxStart = max(0, frameLength - FACE_CROP_SIZE + 1)
        val start = (faceCenter - FACE_CROP_SIZE / 2).toInt().coerceIn(0, maxStart)
        // An even start preserves the phase of the color filter array.
        return start / 2 * 2
    }
}
