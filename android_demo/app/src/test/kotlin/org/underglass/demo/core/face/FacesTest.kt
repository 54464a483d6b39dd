package org.underglass.demo.core.face

import java.util.zip.CRC32
import org.junit.Assert.assertArrayEquals
import org.junit.Assert.assertEquals
import org.junit.Assert.assertTrue
import org.junit.Test
import org.underglass.demo.core.BUNDLED_CATALOG
import org.underglass.demo.core.SELFIE_VECTOR
import org.underglass.demo.core.VECTORS
import org.underglass.demo.core.computeMaxError
import org.underglass.demo.core.computePsnr
import org.underglass.demo.core.getDoubles
import org.underglass.demo.core.getObjects
import org.underglass.demo.core.image.Encoding
import org.underglass.demo.core.image.RgbImage
import org.underglass.demo.core.image.Size
import org.underglass.demo.core.inference.Network
import org.underglass.demo.core.inference.TfliteNetwork
import org.underglass.demo.core.inference.allocateDirectBuffer
import org.underglass.demo.core.loadImage
import org.underglass.demo.core.toFace

/** Compares face cropping, blending and detection with the Python implementation. */
class FacesTest {
    /** Computes the same function as `FakeFaceNetwork` in `test_support/vectors.py`. */
    private class FakeFaceNetwork : Network {
        private val rowBytes = FACE_CROP_SIZE * 3
        private val cropBytes = rowBytes * FACE_CROP_SIZE
        override val inputs = listOf(cropBytes, cropBytes, 16 * Float.SIZE_BYTES).map(::allocateDirectBuffer)
        override val outputs = listOf(allocateDirectBuffer(cropBytes))
        override val executionPlanLength = 1

        override fun runInference() {
            val (capture, coarseOutput, boxes) = inputs
            val firstCoordinate = boxes.getFloat(0).toInt()
            for (offset in 0 until cropBytes) {
                val flippedRow = FACE_CROP_SIZE - 1 - offset / rowBytes
                val flippedValue = capture.get(flippedRow * rowBytes + offset % rowBytes).toInt()
                outputs[0].put(offset, (flippedValue xor coarseOutput.get(offset).toInt() xor firstCoordinate).toByte())
            }
            (inputs + outputs).forEach { it.rewind() }
        }

        override fun close() {}
    }

    private val cropCases = VECTORS.getObjects("face_crops")

    private fun createDetector() =
        FaceDetector(
            TfliteNetwork(BUNDLED_CATALOG.assets.readFile("face_detector.tflite"), threadCount = 1),
            TfliteNetwork(BUNDLED_CATALOG.assets.readFile("face_mesh.tflite"), threadCount = 1),
        )

    private fun rotateClockwise(image: RgbImage): RgbImage {
        val (width, height) = image.size
        val rgb =
            ByteArray(image.rgb.size) { offset ->
                val row = offset / 3 / height
                val column = offset / 3 % height
                image.getValue(x = row, y = height - 1 - column, channel = offset % 3).toByte()
            }
        return RgbImage(Size(height, width), rgb)
    }

    @Test
    fun cropMatchesPython() {
        for (case in cropCases) {
            val capture = case.loadImage("capture")
            for (expected in case.getObjects("faces")) {
                val face = expected.getJSONArray("landmarks").toFace()
                val crop = FaceCrop(face, capture.size)
                assertEquals(expected.getDouble("side_length"), face.sideLength, 1e-9)
                assertEquals(expected.getInt("left"), crop.left)
                assertEquals(expected.getInt("top"), crop.top)
                assertEquals(expected.getInt("rot90_count"), crop.rot90Count)
                val expectedBoxes = expected.getDoubles("boxes").map(Double::toFloat).toFloatArray()
                assertArrayEquals(expectedBoxes, crop.faceInCrop.computeComponentBoxes(), 1e-3f)
                val checksum = CRC32()
                checksum.update(crop.extractPixels(capture).rgb)
                assertEquals(expected.getLong("crop_crc"), checksum.value)
            }
        }
    }

    @Test
    fun blendingMatchesPython() {
        for (case in cropCases) {
            val faces = case.getObjects("faces").map { it.getJSONArray("landmarks").toFace() }
            val refiner = FaceRefiner(FakeFaceNetwork())
            val actual = refiner.refineFaces(case.loadImage("capture"), case.loadImage("coarse_output"), faces)
            val expected = case.loadImage("refined")
            // Python's blend weights are float32, so a few values near a rounding tie differ by 1.
            assertTrue(actual.computeMaxError(expected) <= 1)
            assertTrue(actual.computePsnr(expected) > 80)
        }
    }

    @Test
    fun detectedLandmarksMatchPythonInAllFourRotations() {
        val detector = createDetector()
        val expectedFace = SELFIE_VECTOR.getJSONArray("faces").getJSONArray(0).toFace()
        val tolerance = 0.005 * expectedFace.sideLength
        var image = SELFIE_VECTOR.loadImage("coarse_output")
        var expectedLandmarks = expectedFace.landmarks
        repeat(4) {
            val face = detector.detectFaces(image, Encoding.LINEAR).single()
            val maxError = face.landmarks.zip(expectedLandmarks) { a, b -> (a - b).magnitude }.max()
            assertTrue("landmark error is $maxError pixels, expected under $tolerance", maxError < tolerance)
            expectedLandmarks = expectedLandmarks.map { point -> Point(image.size.height - point.y, point.x) }
            image = rotateClockwise(image)
        }
    }

    @Test
    fun detectorFindsNoFaceInNoise() {
        val noise = cropCases[0].loadImage("capture")
        assertEquals(emptyList<Face>(), createDetector().detectFaces(noise, Encoding.SRGB))
    }
}
