package org.underglass.demo.core.image

import org.junit.Assert.assertEquals
import org.junit.Assert.assertTrue
import org.junit.Test
import org.underglass.demo.core.SELFIE_VECTOR
import org.underglass.demo.core.VECTORS
import org.underglass.demo.core.computeMaxError
import org.underglass.demo.core.computePsnr
import org.underglass.demo.core.convertToRgb
import org.underglass.demo.core.getDoubles
import org.underglass.demo.core.getObjects
import org.underglass.demo.core.getSize
import org.underglass.demo.core.loadFrame
import org.underglass.demo.core.loadImage

/** Tests color conversion, PSNR, stream size selection and orientation. */
class ImageTest {
    private val yuvVector = VECTORS.getJSONObject("yuv_conversion")
    private val supportedSizes =
        listOf(Size(4000, 3000), Size(2560, 1440), Size(2304, 1728), Size(1920, 1080), Size(640, 480))

    @Test
    fun transferTablesMatchPython() {
        assertEquals(VECTORS.getDoubles("srgb_to_linear"), Encoding.LINEAR.fromSrgbTable.map(Int::toDouble))
        assertEquals(VECTORS.getDoubles("linear_to_srgb"), Encoding.LINEAR.toSrgbTable.map(Int::toDouble))
        assertEquals((0..255).toList(), Encoding.SRGB.fromSrgbTable.toList())
    }

    @Test
    fun yuvConversionMatchesPillowAtEachScaleAndCrop() {
        for (entry in yuvVector.getObjects("expected")) {
            val expected = entry.loadImage()
            val maxError = yuvVector.loadFrame().convertToRgb(expected.size).computeMaxError(expected)
            // Pillow truncates instead of rounding, and quantizes a resized plane before converting it.
            assertTrue("maximum error at size ${expected.size} is $maxError", maxError <= 2)
        }
    }

    @Test
    fun yuvConversionIsIndependentOfStrides() {
        for (size in yuvVector.getObjects("expected").map { it.getSize() }) {
            val expected = yuvVector.loadFrame().convertToRgb(size)
            for (rowPadding in listOf(0, 1, 32)) {
                for (chromaPixelStride in 1..2) {
                    val actual = yuvVector.loadFrame(rowPadding, chromaPixelStride).convertToRgb(size)
                    assertEquals(0, actual.computeMaxError(expected))
                }
            }
        }
    }

    @Test
    fun yuvConversionAppliesTheLinearEncoding() {
        val srgbToLinear = VECTORS.getDoubles("srgb_to_linear")
        val frame = yuvVector.loadFrame()
        val expected = frame.convertToRgb().rgb.map { srgbToLinear[it.toInt() and 255].toInt().toByte() }
        assertEquals(expected, frame.convertToRgb(encoding = Encoding.LINEAR).rgb.toList())
    }

    @Test
    fun linearImageIsDisplayedAsSrgb() {
        val image = RgbImage(Size(1, 1), byteArrayOf(255.toByte(), 55, 0))
        val argbPixels = IntArray(1)
        image.writeArgb(Encoding.LINEAR, argbPixels)
        assertEquals(0xFFFF8000.toInt(), argbPixels[0])
    }

    @Test
    fun psnrMatchesPython() {
        val actual = SELFIE_VECTOR.loadImage("capture").computePsnr(SELFIE_VECTOR.loadImage("clean"))
        assertEquals(SELFIE_VECTOR.getDouble("capture_psnr_db"), actual, 1e-6)
    }

    @Test
    fun psnrIsFiniteForZeroAndNanErrors() {
        assertEquals(MAX_PSNR_DB, convertMseToPsnr(0.0, peakValue = 1.0), 0.0)
        assertEquals(0.0, convertMseToPsnr(Double.NaN, peakValue = 1.0), 0.0)
    }

    @Test
    fun aspectRatioCheckMatchesPython() {
        for (case in VECTORS.getObjects("aspect_ratios")) {
            val coversFullSensor = case.getString("kind") == "whole"
            assertEquals("$case", coversFullSensor, case.getSize().matchesAspectRatio(case.getSize("sensor")))
        }
    }

    @Test
    fun panelStreamIsTheSmallestCandidateThatCoversTheSensor() {
        assertEquals(Size(2304, 1728), StreamSizes.selectForPanel(supportedSizes, Size(2304, 1728)))
        assertEquals(Size(2304, 1728), StreamSizes.selectForPanel(supportedSizes, Size(2048, 1024)))
        assertEquals(Size(2304, 1728), StreamSizes.selectForPanel(supportedSizes, Size(1440, 1080)))
        assertEquals(Size(1920, 1080), StreamSizes.selectForPanel(supportedSizes, Size(1280, 720)))
    }

    @Test
    fun panelStreamIsTheLargestCandidateIfNoneCoversTheSensor() {
        assertEquals(Size(4000, 3000), StreamSizes.selectForPanel(supportedSizes, Size(8000, 6000)))
    }

    @Test
    fun calibrationStreamIsUncroppedAndWithinThePixelLimitIfPossible() {
        assertEquals(Size(2304, 1728), StreamSizes.selectForCalibration(supportedSizes))
        assertEquals(Size(4000, 3000), StreamSizes.selectForCalibration(supportedSizes.take(2)))
    }

    @Test
    fun frontCameraRotationMatchesCamera2JpegOrientation() {
        // Camera2's formula takes the device's clockwise angle, which is opposite to the display rotation.
        for (sensorDegrees in listOf(90, 270)) {
            for ((displayRotation, deviceDegrees) in listOf(0, 270, 180, 90).withIndex()) {
                val expected = (sensorDegrees - deviceDegrees + 360) % 360
                assertEquals(expected, Orientation.computeFrontCameraRotation(sensorDegrees, displayRotation))
            }
        }
    }
}
