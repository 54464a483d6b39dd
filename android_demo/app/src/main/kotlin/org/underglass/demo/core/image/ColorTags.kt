package org.underglass.demo.core.image

/** How many leading bytes of a file [hasColorTag] needs. EXIF and XMP data may precede the color profile. */
const val COLOR_TAG_SEARCH_BYTES = 256 * 1024

/** The names of the segments, chunks and boxes that declare a color space in JPEG, PNG, WebP and HEIF. */
private val COLOR_TAG_NAMES = listOf("ICC_PROFILE", "iCCP", "sRGB", "cICP", "gAMA", "ICCP", "colrnclx", "colrprof")

/** The names of the PNG chunk and the HEIF box at which the compressed pixel data starts. */
private val PIXEL_DATA_NAMES = listOf("IDAT", "mdat")

/**
 * Returns whether the [leadingBytes] of an image file declare a color space.
 *
 * Android's decoder cannot answer this, because it reports sRGB for an untagged file too.
 */
fun hasColorTag(leadingBytes: ByteArray): Boolean {
    val text = String(leadingBytes, Charsets.ISO_8859_1)
    val headerLength = text.findAnyOf(PIXEL_DATA_NAMES)?.first ?: text.length
    val header = text.take(headerLength)
    return COLOR_TAG_NAMES.any { it in header }
}
