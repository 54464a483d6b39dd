package org.underglass.demo.media

import android.content.ContentResolver
import android.content.ContentValues
import android.graphics.Bitmap
import android.net.Uri
import android.provider.MediaStore.Images.Media
import java.time.LocalDateTime
import java.time.format.DateTimeFormatter

/**
 * Adds images to the device's shared gallery (MediaStore). This needs no permission and never replaces a file.
 *
 * @param resolver The app's content resolver.
 */
class GalleryWriter(private val resolver: ContentResolver) {
    /**
     * Saves all of the images or, if one fails, none of them. MediaStore's own exceptions are rethrown.
     *
     * @param images Each bitmap with its path relative to [OUTPUT_DIRECTORY]. A path ending in `.png` is saved as PNG,
     *   and any other as JPEG.
     * @throws IllegalStateException If an entry cannot be created or written.
     */
    fun saveImages(vararg images: Pair<String, Bitmap>) {
        val entryUris = mutableListOf<Uri>()
        try {
            for ((path, bitmap) in images) {
                val isPng = path.endsWith(".png")
                val uri = insertPendingEntry(path, if (isPng) "image/png" else "image/jpeg")
                entryUris += uri
                val format = if (isPng) Bitmap.CompressFormat.PNG else Bitmap.CompressFormat.JPEG
                val isWritten = resolver.openOutputStream(uri)?.use { bitmap.compress(format, JPEG_QUALITY, it) }
                check(isWritten == true) { "cannot write $OUTPUT_DIRECTORY/$path" }
            }
            entryUris.forEach(::publishEntry)
        } catch (error: Exception) {
            entryUris.forEach { resolver.delete(it, null, null) }
            throw error
        }
    }

    /** Creates an entry that other apps cannot see until it is published. */
    private fun insertPendingEntry(path: String, mimeType: String): Uri {
        val values = ContentValues()
        values.put(Media.RELATIVE_PATH, "$OUTPUT_DIRECTORY/$path".substringBeforeLast('/'))
        values.put(Media.DISPLAY_NAME, path.substringAfterLast('/'))
        values.put(Media.MIME_TYPE, mimeType)
        values.put(Media.IS_PENDING, 1)
        return resolver.insert(Media.EXTERNAL_CONTENT_URI, values)
            ?: error("cannot create a gallery entry for $OUTPUT_DIRECTORY/$path")
    }

    private fun publishEntry(uri: Uri) {
        val values = ContentValues()
        values.put(Media.IS_PENDING, 0)
        resolver.update(uri, values, null, null)
    }

    companion object {
        /** The app's directory, relative to the root of shared storage. */
        const val OUTPUT_DIRECTORY = "Pictures/Underglass"
        private const val JPEG_QUALITY = 95

        /** Returns the local time to the millisecond, for use as a file name. */
        fun formatTimestamp(): String = LocalDateTime.now().format(DateTimeFormatter.ofPattern("yyyyMMdd-HHmmss-SSS"))
    }
}
