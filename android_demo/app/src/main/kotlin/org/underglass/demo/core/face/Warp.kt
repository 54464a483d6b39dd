package org.underglass.demo.core.face

import kotlin.math.abs
import kotlin.math.ceil
import kotlin.math.floor
import kotlin.math.max
import org.underglass.demo.core.image.RgbImage

/**
 * Resamples a square region of this image through a similarity transform.
 *
 * To prevent aliasing, each output pixel averages about one bilinear sample for each source pixel that it covers.
 *
 * @param transform Maps a position in the output to a position in this image.
 * @param outputSize The side of the output, in pixels.
 * @return (outputSize, outputSize, 3) RGB values in 0..255. Positions outside this image are black.
 */
fun RgbImage.warpSquare(transform: SimilarityTransform, outputSize: Int): FloatArray {
    val scaleRotation = transform.scaleRotation
    val translation = transform.translation
    val samplesPerAxis = max(1, ceil(scaleRotation.magnitude - 0.5).toInt())
    val sampleWeight = 1.0 / (samplesPerAxis * samplesPerAxis)
    val output = FloatArray(outputSize * outputSize * 3)
    for (row in 0 until outputSize * samplesPerAxis) {
        for (column in 0 until outputSize * samplesPerAxis) {
            val outputX = (column + 0.5) / samplesPerAxis
            val outputY = (row + 0.5) / samplesPerAxis
            val sourceX = scaleRotation.x * outputX - scaleRotation.y * outputY + translation.x - 0.5
            val sourceY = scaleRotation.y * outputX + scaleRotation.x * outputY + translation.y - 0.5
            val left = floor(sourceX).toInt()
            val top = floor(sourceY).toInt()
            val offset = (row / samplesPerAxis * outputSize + column / samplesPerAxis) * 3
            for (corner in 0 until 4) {
                val x = left + corner % 2
                val y = top + corner / 2
                if (x < 0 || y < 0 || x >= size.width || y >= size.height) continue
                val weight = (sampleWeight * (1 - abs(sourceX - x)) * (1 - abs(sourceY - y))).toFloat()
                for (channel in 0 until 3) output[offset + channel] += weight * getValue(x, y, channel)
            }
        }
    }
    return output
}
