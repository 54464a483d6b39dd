package org.underglass.demo.core.image

private const val OPAQUE_ALPHA = 255 shl 24

/**
 * An 8-bit RGB image in the memory layout of the exported models' inputs and outputs.
 *
 * @property size The width and height.
 * @property rgb The unsigned code values, laid out as (H, W, 3) without padding.
 */
class RgbImage(val size: Size, val rgb: ByteArray = ByteArray(size.pixelCount * 3)) {
    /** Returns the code value, in 0..255, of [channel] at column [x] and row [y]. */
    fun getValue(x: Int, y: Int, channel: Int): Int = rgb[(y * size.width + x) * 3 + channel].toInt() and 255

    /**
     * Converts this image to the packed, opaque sRGB pixels of an Android bitmap.
     *
     * @param encoding The transfer function of this image.
     * @param argbPixels Receives one ARGB value for each pixel.
     */
    fun writeArgb(encoding: Encoding, argbPixels: IntArray) {
        val lookupTable = encoding.toSrgbTable
        var offset = 0
        for (index in 0 until size.pixelCount) {
            val red = lookupTable[rgb[offset].toInt() and 255]
            val green = lookupTable[rgb[offset + 1].toInt() and 255]
            val blue = lookupTable[rgb[offset + 2].toInt() and 255]
            argbPixels[index] = OPAQUE_ALPHA or (red shl 16) or (green shl 8) or blue
            offset += 3
        }
    }

    companion object {
        /** Returns an image of [size] from packed [argbPixels], with each channel mapped through [lookupTable]. */
        fun fromArgb(size: Size, argbPixels: IntArray, lookupTable: IntArray): RgbImage {
            val rgb =
                ByteArray(size.pixelCount * 3) { offset ->
                    val channel = offset % 3
                    val codeValue = (argbPixels[offset / 3] shr (16 - 8 * channel)) and 255
                    lookupTable[codeValue].toByte()
                }
            return RgbImage(size, rgb)
        }
    }
}
