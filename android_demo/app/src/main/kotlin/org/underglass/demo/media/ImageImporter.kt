package org.underglass.demo.media

import android.content.ContentResolver
import android.graphics.Bitmap
import android.graphics.BitmapFactory
import android.graphics.Canvas
import android.graphics.Matrix
import android.graphics.Paint
import android.media.ExifInterface
import android.net.Uri
import java.io.InputStream
import kotlin.math.max
import org.underglass.demo.core.image.COLOR_TAG_SEARCH_BYTES
import org.underglass.demo.core.image.Orientation
import org.underglass.demo.core.image.RgbImage
import org.underglass.demo.core.image.Size
import org.underglass.demo.core.image.hasColorTag
import org.underglass.demo.core.inference.CameraMode

/**
 * An input of the still pipeline.
 *
 * @property image The pixels, at the sensor's size and orientation and in the panel's encoding.
 * @property displayOrientation The transform that makes the restored image upright.
 */
class StillInput(val image: RgbImage, val displayOrientation: Orientation)

/**
 * Reads an image file as an input of the still pipeline.
 *
 * In a simulated mode the file is any sRGB photo, which is rotated to the sensor's orientation, cropped and scaled.
 * Otherwise it is a capture through the panel and is read as `underglass restore` reads it: without rotation, and in
 * the panel's encoding unless it has a color tag.
 *
 * @param resolver The app's content resolver.
 * @param uri The image file.
 * @param mode The panel, and whether it is simulated.
 */
class ImageImporter(private val resolver: ContentResolver, private val uri: Uri, private val mode: CameraMode) {
    private val sensorSize = mode.panel.sensorSize

    /**
     * Returns the decoded image with its display orientation.
     *
     * @throws IllegalStateException If the file cannot be decoded, or is a capture without the sensor's aspect ratio.
     * @throws java.io.IOException If the file cannot be read.
     */
    fun readImage(): StillInput {
        val storedSize = readStoredSize()
        check(mode.isSimulated || storedSize.matchesAspectRatio(sensorSize)) {
            "image size $storedSize does not have the aspect ratio of the $sensorSize sensor of panel " +
                "${mode.panel.name}; use `underglass restore` for other sizes"
        }
        val isLandscape = storedSize.width > storedSize.height
        val isSensorLandscape = sensorSize.width > sensorSize.height
        val needsRotation = mode.isSimulated && isLandscape != isSensorLandscape
        val rotation = Orientation(if (needsRotation) 270 else 0)
        val bitmap = fitToSensor(decodeBitmap(storedSize, rotation), rotation)

        val exif = openStream().use(::ExifInterface)
        val isTagged = declaresColorSpace(exif)
        // The canvas has converted a tagged file to sRGB. Any other capture is already in the panel's encoding.
        val isSrgb = mode.isSimulated || (isTagged && mode.panel.followsSrgbTag)
        val image = if (isSrgb) bitmap.toRgbImage(mode.panel.encoding.fromSrgbTable) else bitmap.toRgbImage()

        val orientationTag = exif.getAttributeInt(ExifInterface.TAG_ORIENTATION, ExifInterface.ORIENTATION_NORMAL)
        val exifOrientation = Orientation.fromExif(orientationTag)
        val remainingDegrees = (exifOrientation.degrees - rotation.degrees).mod(360)
        return StillInput(image, exifOrientation.copy(degrees = remainingDegrees))
    }

    private fun openStream(): InputStream = resolver.openInputStream(uri) ?: error("cannot open $uri")

    private fun readStoredSize(): Size {
        val options = BitmapFactory.Options()
        options.inJustDecodeBounds = true
        openStream().use { BitmapFactory.decodeStream(it, null, options) }
        check(options.outWidth > 0 && options.outHeight > 0) {
            "the file is not in an image format that Android decodes, such as JPEG or PNG"
        }
        return Size(options.outWidth, options.outHeight)
    }

    /** Decodes the file, subsampled by the largest power of two at which it still covers the sensor. */
    private fun decodeBitmap(storedSize: Size, rotation: Orientation): Bitmap {
        val maxSubsampling = (1 / computeCoverScale(storedSize, rotation)).toInt()
        val options = BitmapFactory.Options()
        options.inSampleSize = Integer.highestOneBit(max(1, maxSubsampling))
        return openStream().use { BitmapFactory.decodeStream(it, null, options) }
            ?: error("cannot decode the $storedSize image because its data is corrupt")
    }

    /** Returns [bitmap] rotated, scaled to cover the sensor, and center-cropped to it. */
    private fun fitToSensor(bitmap: Bitmap, rotation: Orientation): Bitmap {
        val scale = computeCoverScale(bitmap.imageSize, rotation)
        val matrix = Matrix()
        matrix.setOrientation(bitmap.imageSize, rotation)
        matrix.postScale(scale, scale)
        matrix.postTranslate(sensorSize.width / 2f, sensorSize.height / 2f)
        val output = createOpaqueBitmap(sensorSize)
        Canvas(output).drawBitmap(bitmap, matrix, Paint(Paint.FILTER_BITMAP_FLAG))
        return output
    }

    /** Returns the smallest scale at which an image of [size] covers the sensor after [rotation]. */
    private fun computeCoverScale(size: Size, rotation: Orientation): Float {
        val (width, height) = rotation.transformSize(size)
        return max(sensorSize.width.toFloat() / width, sensorSize.height.toFloat() / height)
    }

    private fun declaresColorSpace(exif: ExifInterface): Boolean {
        if (exif.getAttributeInt(ExifInterface.TAG_COLOR_SPACE, 0) == EXIF_COLOR_SPACE_SRGB) return true
        val leadingBytes = ByteArray(COLOR_TAG_SEARCH_BYTES)
        openStream().buffered().use { it.read(leadingBytes) }
        return hasColorTag(leadingBytes)
    }

    private companion object {
        const val EXIF_COLOR_SPACE_SRGB = 1
    }
}
