package org.underglass.demo.media

import android.graphics.Bitmap
import android.graphics.Matrix
import org.underglass.demo.core.image.Encoding
import org.underglass.demo.core.image.Orientation
import org.underglass.demo.core.image.RgbImage
import org.underglass.demo.core.image.Size

/**
 * Two bitmaps of the same size for side-by-side display, in the sensor's orientation.
 *
 * @property before The bitmap shown left of the divider.
 * @property after The bitmap shown right of the divider.
 */
class BitmapPair(val before: Bitmap, val after: Bitmap) {
    /** Allocates two opaque bitmaps of [size]. */
    constructor(size: Size) : this(createOpaqueBitmap(size), createOpaqueBitmap(size))

    val size = after.imageSize
}

/** The width and height of this bitmap. */
val Bitmap.imageSize: Size
    get() = Size(width, height)

/** Returns a mutable 8-bit bitmap of [size] whose alpha channel is ignored. */
fun createOpaqueBitmap(size: Size): Bitmap {
    val bitmap = Bitmap.createBitmap(size.width, size.height, Bitmap.Config.ARGB_8888)
    bitmap.setHasAlpha(false)
    return bitmap
}

/**
 * Replaces this bitmap's pixels with an image, converted to sRGB.
 *
 * @param image An image of this bitmap's size.
 * @param encoding The transfer function of [image].
 * @param argbBuffer Scratch space with one element for each pixel. Pass one to avoid an allocation for each frame.
 */
fun Bitmap.setImage(image: RgbImage, encoding: Encoding, argbBuffer: IntArray = IntArray(image.size.pixelCount)) {
    image.writeArgb(encoding, argbBuffer)
    setPixels(argbBuffer, 0, width, 0, 0, width, height)
}

/** Returns a new sRGB bitmap of this image, whose transfer function is [encoding]. */
fun RgbImage.toBitmap(encoding: Encoding): Bitmap {
    val bitmap = createOpaqueBitmap(size)
    bitmap.setImage(this, encoding)
    return bitmap
}

/** Returns this bitmap's pixels with each channel mapped through [lookupTable], which by default is the identity. */
fun Bitmap.toRgbImage(lookupTable: IntArray = Encoding.SRGB.fromSrgbTable): RgbImage {
    val argbPixels = IntArray(imageSize.pixelCount)
    getPixels(argbPixels, 0, width, 0, 0, width, height)
    return RgbImage.fromArgb(imageSize, argbPixels, lookupTable)
}

/** Sets this matrix to move the center of an image of [size] to the origin and then apply [orientation]. */
fun Matrix.setOrientation(size: Size, orientation: Orientation) {
    setTranslate(-size.width / 2f, -size.height / 2f)
    postRotate(orientation.degrees.toFloat())
    if (orientation.isMirrored) postScale(-1f, 1f)
}

/** Returns a bitmap with this one's pixels rotated and mirrored by [orientation]. */
fun Bitmap.applyOrientation(orientation: Orientation): Bitmap {
    val matrix = Matrix()
    matrix.setOrientation(imageSize, orientation)
    return Bitmap.createBitmap(this, 0, 0, width, height, matrix, false)
}
