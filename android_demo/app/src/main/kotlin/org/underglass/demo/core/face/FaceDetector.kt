package org.underglass.demo.core.face

import kotlin.math.ceil
import kotlin.math.max
import kotlin.math.min
import kotlin.math.roundToInt
import org.underglass.demo.core.image.Encoding
import org.underglass.demo.core.image.RgbImage
import org.underglass.demo.core.image.Size
import org.underglass.demo.core.image.downsampleTo
import org.underglass.demo.core.inference.Network

/**
 * Detects faces at any roll angle with two MediaPipe models. This is a port of `runtime/faces/detector.py`.
 *
 * @param detectionNetwork The face detection model, which proposes candidates.
 * @param meshNetwork The face mesh model, which confirms a candidate and locates its landmarks.
 */
class FaceDetector(private val detectionNetwork: Network, private val meshNetwork: Network) {
    private class Candidate(val score: Float, val face: Face)

    /** One detection in a tile. Its keypoints are both eyes, the nose and the center of the mouth. */
    private class Detection(val score: Float, val keypoints: List<Point>)

    /** Returns up to 16 faces in [image], whose transfer function is [encoding], largest first. */
    fun detectFaces(image: RgbImage, encoding: Encoding): List<Face> {
        val faces = mutableListOf<Face>()
        val candidates = findCandidates(image, encoding).sortedByDescending { it.score }.take(MAX_CANDIDATES)
        for (candidate in candidates) {
            if (!isDistinct(candidate.face, faces)) continue
            // The second pass is cropped by the first pass's landmarks, which are more accurate than the detector's.
            val firstEstimate = fitMesh(image, candidate.face) ?: continue
            val face = fitMesh(image, firstEstimate) ?: continue
            if (isDistinct(face, faces)) faces += face
        }
        return faces.sortedByDescending { it.sideLength }.take(MAX_FACES)
    }

    private fun isDistinct(face: Face, knownFaces: List<Face>) =
        knownFaces.all {
            (face.center - it.center).magnitude > MIN_CENTER_DISTANCE * max(face.sideLength, it.sideLength)
        }

    /** Returns the face that the mesh model finds near [estimate], or null if it finds none. */
    private fun fitMesh(image: RgbImage, estimate: Face): Face? {
        val scaleRotation = estimate.pose * (FACE_CROP_SIZE * MESH_CROP_FRACTION / INPUT_SIZE)
        val translation = estimate.center - scaleRotation * Point(INPUT_SIZE / 2, INPUT_SIZE / 2)
        val cropToImage = SimilarityTransform(scaleRotation, translation)
        val crop = image.warpSquare(cropToImage, INPUT_SIZE)
        // The mesh model fails on dark input, and most linear images are dark.
        val maxValue = max(crop.max(), 1f)
        for (index in crop.indices) crop[index] /= maxValue
        meshNetwork.inputs[0].asFloatBuffer().put(crop)
        meshNetwork.runInference()

        val confidenceLogit = meshNetwork.outputs[1].getFloat(0)
        if (confidenceLogit < 0) return null
        val vertices = meshNetwork.outputs[0].asFloatBuffer()
        val landmarks =
            LANDMARK_VERTICES.map { vertexIndices ->
                val points = vertexIndices.map { Point(vertices[3 * it], vertices[3 * it + 1]) }
                cropToImage.transformPoint(points.computeCentroid())
            }
        return Face(landmarks)
    }

    /** Runs the detector on overlapping square tiles, in all four rotations because a sensor is rarely upright. */
    private fun findCandidates(image: RgbImage, encoding: Encoding): List<Candidate> {
        val (width, height) = image.size
        val minTileSize = (max(width, height) + MAX_TILES_PER_AXIS - 1) / MAX_TILES_PER_AXIS
        val tileSize = max(min(width, height), minTileSize)
        val scale = tileSize.toDouble() / INPUT_SIZE
        val scaledSize = Size(max(1, (width / scale).roundToInt()), max(1, (height / scale).roundToInt()))
        val scaledImage = image.downsampleTo(scaledSize)

        val candidates = mutableListOf<Candidate>()
        for (left in computeTileStarts(scaledSize.width)) {
            for (top in computeTileStarts(scaledSize.height)) {
                for (rot90Count in 0 until 4) {
                    val tile = extractTile(scaledImage, left, top, rot90Count, encoding)
                    for (detection in detectInTile(tile)) {
                        val keypoints =
                            detection.keypoints.map {
                                (it.rotateClockwise(rot90Count, INPUT_SIZE) + Point(left, top)) * scale
                            }
                        val templateToImage = SimilarityTransform.fitPoints(TEMPLATE_KEYPOINTS, keypoints)
                        val face = Face(Face.TEMPLATE.map(templateToImage::transformPoint))
                        candidates += Candidate(detection.score, face)
                    }
                }
            }
        }
        return candidates
    }

    /** Returns evenly spaced offsets of tiles that cover [length] pixels and overlap by at least half. */
    private fun computeTileStarts(length: Int): List<Int> {
        val lastStart = max(0, length - INPUT_SIZE)
        val intervalCount = ceil(2.0 * lastStart / INPUT_SIZE).toInt()
        return List(intervalCount + 1) { it * lastStart / max(intervalCount, 1) }
    }

    /** Returns a rotated tile as sRGB values in -1..1, padded with black. */
    private fun extractTile(image: RgbImage, left: Int, top: Int, rot90Count: Int, encoding: Encoding): FloatArray {
        val tile = FloatArray(INPUT_SIZE * INPUT_SIZE * 3) { -1f }
        for (y in 0 until min(INPUT_SIZE, image.size.height)) {
            for (x in 0 until min(INPUT_SIZE, image.size.width)) {
                val offset = getRotatedOffset(x, y, rot90Count, INPUT_SIZE)
                for (channel in 0 until 3) {
                    val srgbValue = encoding.toSrgbTable[image.getValue(left + x, top + y, channel)]
                    tile[offset + channel] = srgbValue / 127.5f - 1
                }
            }
        }
        return tile
    }

    private fun detectInTile(tile: FloatArray): List<Detection> {
        detectionNetwork.inputs[0].asFloatBuffer().put(tile)
        detectionNetwork.runInference()
        val regressions = detectionNetwork.outputs[0].asFloatBuffer()
        val scores = detectionNetwork.outputs[1].asFloatBuffer()
        val anchorSpacing = INPUT_SIZE.toDouble() / ANCHORS_PER_AXIS
        return (0 until ANCHORS_PER_AXIS * ANCHORS_PER_AXIS)
            .filter { scores[it] > 0 }
            .map { index ->
                val anchor = Point(index % ANCHORS_PER_AXIS + 0.5, index / ANCHORS_PER_AXIS + 0.5) * anchorSpacing
                val keypoints =
                    List(TEMPLATE_KEYPOINTS.size) { keypointIndex ->
                        val offset = VALUES_PER_ANCHOR * index + BOX_VALUE_COUNT + 2 * keypointIndex
                        anchor + Point(regressions[offset], regressions[offset + 1])
                    }
                Detection(scores[index], keypoints)
            }
    }

    private companion object {
        /** The side in pixels of both models' inputs. */
        const val INPUT_SIZE = 192
        const val ANCHORS_PER_AXIS = 48

        // The detector regresses a box for each anchor, followed by the x and y offsets of its keypoints.
        const val VALUES_PER_ANCHOR = 16
        const val BOX_VALUE_COUNT = 4

        /** The side of the mesh model's crop, as a fraction of [Face.sideLength]. */
        const val MESH_CROP_FRACTION = 0.92

        /** Faces whose centers are no farther apart than this fraction of the larger side length are duplicates. */
        const val MIN_CENTER_DISTANCE = 0.25

        /** The limit on an image's long side, in tile sides. */
        const val MAX_TILES_PER_AXIS = 8
        const val MAX_FACES = 16
        const val MAX_CANDIDATES = 32 * MAX_FACES

        /** For each landmark, the mesh vertices whose centroid it is. */
        val LANDMARK_VERTICES = listOf(listOf(33, 133), listOf(362, 263), listOf(4), listOf(61), listOf(291))

        /** The detector's keypoints on the template face. */
        val TEMPLATE_KEYPOINTS = Face.TEMPLATE.take(3) + Face.TEMPLATE.drop(3).computeCentroid()
    }
}
