package org.underglass.demo.core.inference

import java.io.File
import java.nio.ByteBuffer
import java.nio.channels.FileChannel
import org.json.JSONObject

/** Read-only access to a directory tree, in the APK's assets or in the file system. */
fun interface FileSource {
    /**
     * Returns the contents of the file at the relative [path], in a direct buffer.
     *
     * @throws java.io.IOException If the file cannot be read.
     */
    fun readFile(path: String): ByteBuffer

    /** Returns the JSON object in the UTF-8 file at the relative [path]. */
    fun readJson(path: String): JSONObject = JSONObject(Charsets.UTF_8.decode(readFile(path)).toString())

    /** Returns a source for the subdirectory at the relative [directoryPath]. */
    fun resolveDirectory(directoryPath: String): FileSource = FileSource { path -> readFile("$directoryPath/$path") }

    companion object {
        /** Returns a source that memory-maps the files under [directory]. */
        fun fromDirectory(directory: File): FileSource = FileSource { path ->
            File(directory, path).inputStream().channel.use { it.map(FileChannel.MapMode.READ_ONLY, 0, it.size()) }
        }
    }
}
