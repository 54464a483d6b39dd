package org.underglass.demo.core.image

import java.nio.ByteBuffer
import kotlin.math.min

/** A reusable copy of one plane of a camera image, with its original row padding and interleaving. */
class YuvPlane {
    /** The samples. The array may be longer than the plane. */
    var bytes = ByteArray(0)
        private set

    /** The distance between rows, in bytes. */
    var rowStride = 0
        private set

    /** The distance between adjacent samples of a row, in bytes. */
    var pixelStride = 0
        private set

    /** Copies the remaining bytes of [source], whose layout is given by [rowStride] and [pixelStride]. */
    fun copyFrom(source: ByteBuffer, rowStride: Int, pixelStride: Int) {
        // The last row has no padding, so the length is not a multiple of the row stride.
        val length = source.remaining()
        if (bytes.size < length) bytes = ByteArray(length)
        source.get(bytes, 0, length)
        this.rowStride = rowStride
        this.pixelStride = pixelStride
    }
}

/** A reusable YUV 4:2:0 camera frame in the sensor's orientation. */
class YuvFrame {
    val y = YuvPlane()
    val u = YuvPlane()
    val v = YuvPlane()
    var size = Size(0, 0)

    /** Whether the frame was exposed after exposure, white balance and focus were locked. */
    var isLocked = false
}

/**
 * Converts camera frames to RGB, center-cropped to the aspect ratio of [targetSize] and scaled to that size.
 *
 * Camera2's YUV is full-range BT.601 with the sRGB transfer function. Luma is interpolated bilinearly, so half size
 * gives the mean of each 2x2 block and full size gives the original pixels. Chroma uses the nearest sample.
 *
 * @property sourceSize The size of the input frames.
 * @property targetSize The size of the output images.
 * @param encoding The transfer function of the output images.
 */
class YuvConverter(val sourceSize: Size, val targetSize: Size, encoding: Encoding) {
    private val scale =
        min(sourceSize.width.toDouble() / targetSize.width, sourceSize.height.toDouble() / targetSize.height)
    private val columnTaps = FilterTaps(sourceSize.width, targetSize.width, scale)
    private val rowTaps = FilterTaps(sourceSize.height, targetSize.height, scale)

    /** Clamps an sRGB value in -256..511 and converts it to the output's transfer function in one lookup. */
    private val outputTable =
        ByteArray(256 + 2 * CLAMP_MARGIN) { encoding.fromSrgbTable[(it - CLAMP_MARGIN).coerceIn(0, 255)].toByte() }

    /** Converts [frame], which must have [sourceSize], into [output], which must have [targetSize]. */
    fun convertFrame(frame: YuvFrame, output: RgbImage) {
        // Local variables keep field reads out of the inner loop.
        val yBytes = frame.y.bytes
        val uBytes = frame.u.bytes
        val vBytes = frame.v.bytes
        val lumaColumns = columnTaps.lumaIndices
        val columnWeights = columnTaps.lumaWeights
        val chromaColumns = columnTaps.chromaIndices
        val chromaPixelStride = frame.u.pixelStride
        val outputTable = outputTable
        val rgb = output.rgb
        var offset = 0
        for (row in 0 until targetSize.height) {
            val upperRowOffset = rowTaps.lumaIndices[row] * frame.y.rowStride
            val lowerRowOffset = upperRowOffset + frame.y.rowStride
            val rowWeight = rowTaps.lumaWeights[row]
            // Camera2 guarantees that U and V have the same strides, and that Y has a pixel stride of 1.
            val chromaRowOffset = rowTaps.chromaIndices[row] * frame.u.rowStride
            for (column in lumaColumns.indices) {
                val lumaColumn = lumaColumns[column]
                val columnWeight = columnWeights[column]
                val upperLuma = interpolateSamples(yBytes, upperRowOffset + lumaColumn, columnWeight)
                val lowerLuma = interpolateSamples(yBytes, lowerRowOffset + lumaColumn, columnWeight)
                val y = interpolateValues(upperLuma, lowerLuma, rowWeight) + LUMA_BIAS
                val chromaOffset = chromaRowOffset + chromaColumns[column] * chromaPixelStride
                val u = (uBytes[chromaOffset].toInt() and 255) - 128
                val v = (vBytes[chromaOffset].toInt() and 255) - 128
                rgb[offset] = outputTable[(y + RED_FROM_V * v) shr FRACTION_BITS]
                rgb[offset + 1] = outputTable[(y - GREEN_FROM_U * u - GREEN_FROM_V * v) shr FRACTION_BITS]
                rgb[offset + 2] = outputTable[(y + BLUE_FROM_U * u) shr FRACTION_BITS]
                offset += 3
            }
        }
    }

    private fun interpolateSamples(bytes: ByteArray, offset: Int, weight: Int) =
        interpolateValues(bytes[offset].toInt() and 255, bytes[offset + 1].toInt() and 255, weight)

    /** Interpolates linearly with a [weight] in 0..256, which adds 8 fractional bits to the result. */
    private fun interpolateValues(first: Int, second: Int, weight: Int) = (first shl 8) + (second - first) * weight

    /** The source samples of each target pixel along one axis. */
    private class FilterTaps(sourceLength: Int, targetLength: Int, scale: Double) {
        // An even crop margin preserves the phase of the chroma samples and of the color filter array.
        private val margin = (sourceLength - targetLength * scale).toInt() / 4 * 2
        private val positions =
            DoubleArray(targetLength) { (margin + (it + 0.5) * scale - 0.5).coerceIn(0.0, sourceLength - 1.0) }

        /** The first of two adjacent luma samples. */
        val lumaIndices = IntArray(targetLength) { min(positions[it].toInt(), sourceLength - 2) }

        /** The weight of the second luma sample, in 0..256. */
        val lumaWeights = IntArray(targetLength) { Math.round((positions[it] - lumaIndices[it]) * 256).toInt() }
        val chromaIndices = IntArray(targetLength) { (positions[it] + 0.5).toInt() / 2 }
    }

    private companion object {
        const val FRACTION_BITS = 16

        // The BT.601 coefficients, in fixed point.
        const val RED_FROM_V = 91881
        const val GREEN_FROM_U = 22554
        const val GREEN_FROM_V = 46802
        const val BLUE_FROM_U = 116130

        /** The number of `outputTable` entries on each side of 0..255. */
        const val CLAMP_MARGIN = 256

        /** The index of code value 0 in `outputTable`, plus 0.5 for rounding, in fixed point. */
        const val LUMA_BIAS = (CLAMP_MARGIN shl FRACTION_BITS) + (1 shl (FRACTION_BITS - 1))
    }
}
