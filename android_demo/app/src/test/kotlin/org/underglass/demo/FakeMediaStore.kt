package org.underglass.demo

import android.content.ContentProvider
import android.content.ContentValues
import android.database.Cursor
import android.net.Uri
import android.os.ParcelFileDescriptor
import java.io.File
import java.nio.file.Files
import org.underglass.demo.core.BUILD_DIRECTORY

/** The part of MediaStore that an app uses to add images, backed by a temporary directory. */
class FakeMediaStore : ContentProvider() {
    private val rootDirectory = Files.createTempDirectory(BUILD_DIRECTORY.toPath(), "gallery").toFile()
    private val rows = linkedMapOf<Uri, ContentValues>()

    /** The number of further entries that can be written before the storage is full. */
    var remainingCapacity = Int.MAX_VALUE

    /** The relative paths of all entries, including pending ones. */
    val entryPaths: List<String>
        get() = rows.values.map(::getPath)

    /** The files of the entries that are no longer pending. */
    val publishedFiles: List<File>
        get() = rows.values.filter { it.getAsInteger("is_pending") == 0 }.map { rootDirectory.resolve(getPath(it)) }

    /** Deletes the temporary directory. */
    fun deleteFiles() {
        rootDirectory.deleteRecursively()
    }

    private fun getPath(row: ContentValues) = "${row["relative_path"]}/${row["_display_name"]}"

    override fun insert(uri: Uri, values: ContentValues?): Uri {
        remainingCapacity -= 1
        val entryUri = Uri.withAppendedPath(uri, "$remainingCapacity")
        rows[entryUri] = values!!
        return entryUri
    }

    override fun openFile(uri: Uri, mode: String): ParcelFileDescriptor {
        check(remainingCapacity >= 0) { "No space left on device" }
        val file = rootDirectory.resolve(getPath(rows.getValue(uri)))
        file.parentFile!!.mkdirs()
        return ParcelFileDescriptor.open(file, ParcelFileDescriptor.parseMode("rwt"))
    }

    override fun update(uri: Uri, values: ContentValues?, selection: String?, selectionArgs: Array<String>?): Int {
        rows.getValue(uri).putAll(values)
        return 1
    }

    override fun delete(uri: Uri, selection: String?, selectionArgs: Array<String>?): Int {
        rows.remove(uri)
        return 1
    }

    override fun onCreate() = true

    override fun getType(uri: Uri) = null

    override fun query(
        uri: Uri,
        projection: Array<String>?,
        selection: String?,
        selectionArgs: Array<String>?,
        sortOrder: String?,
    ): Cursor? = null
}
