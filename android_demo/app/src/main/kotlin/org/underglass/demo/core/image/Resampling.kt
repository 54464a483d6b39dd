package org.underglass.demo.core.image

import kotlin.math.max

/** Returns this image downsampled to [targetSize] with a box filter: each pixel is the mean of those that it covers. */
fun RgbImage.downsampleTo(targetSize: Size): RgbImage {
    val output = RgbImage(targetSize)
    val columnRanges = List(targetSize.width) { getSourceRange(it, size.width, targetSize.width) }
    var offset = 0
    for (row in 0 until targetSize.height) {
        val rowRange = getSourceRange(row, size.height, targetSize.height)
        for (columnRange in columnRanges) {
            val sampleCount = (rowRange.last - rowRange.first + 1) * (columnRange.last - columnRange.first + 1)
            for (channel in 0 until 3) {
                // Starting at half the divisor makes the integer division round to nearest.
                var sum = sampleCount / 2
                for (y in rowRange) {
                    for (x in columnRange) sum += getValue(x, y, channel)
                }
                output.rgb[offset++] = (sum / sampleCount).toByte()
            }
        }
    }
    return output
}

/** Returns the source indices, at least one, that [targetIndex] covers along one axis. */
private fun getSourceRange(targetIndex: Int, sourceLength: Int, targetLength: Int): IntRange {
    val start = targetIndex * sourceLength / targetLength
    val end = (targetIndex + 1) * sourceLength / targetLength
    return start until max(start + 1, end)
}
