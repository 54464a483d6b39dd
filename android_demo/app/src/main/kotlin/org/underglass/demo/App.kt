package org.underglass.demo

import android.app.Application
import android.content.Context
import android.os.Handler
import android.os.HandlerThread
import android.os.Process
import java.nio.ByteBuffer
import java.nio.channels.Channels
import org.underglass.demo.core.inference.Catalog
import org.underglass.demo.core.inference.allocateDirectBuffer

/**
 * Owns the worker threads and the catalog of bundled models.
 *
 * All activities share the threads, so one activity releases the camera and its models before the next acquires them.
 */
class App : Application() {
    /** Runs Camera2's callbacks. Post nothing slow here, or the camera has to wait for its buffers. */
    val cameraHandler by lazy { startHandlerThread("camera", Process.THREAD_PRIORITY_DISPLAY) }

    /** Processes preview frames. */
    val previewHandler by lazy { startHandlerThread("viewfinder", Process.THREAD_PRIORITY_DISPLAY) }

    /** Processes stills, and runs file I/O and the on-screen benchmark. */
    val stillHandler by lazy { startHandlerThread("stills", Process.THREAD_PRIORITY_DEFAULT) }

    /** The bundled panels. The first access reads a file, so do not use it on the UI thread. */
    val catalog by lazy { Catalog(::readAsset) }

    private fun readAsset(path: String): ByteBuffer =
        assets.open(path).use { stream ->
            val channel = Channels.newChannel(stream)
            val buffer = allocateDirectBuffer(stream.available())
            while (buffer.hasRemaining()) {
                check(channel.read(buffer) >= 0) {
                    "asset $path has ${buffer.position()} bytes, expected ${buffer.capacity()}; reinstall the app"
                }
            }
            buffer.rewind()
            buffer
        }

    private fun startHandlerThread(name: String, priority: Int): Handler {
        val thread = HandlerThread(name, priority)
        thread.start()
        return Handler(thread.looper)
    }
}

/** The process's [App]. */
val Context.app: App
    get() = applicationContext as App

/** The number of CPU inference threads. Few phones have more than four fast cores, and a slow core stalls the rest. */
val INFERENCE_THREAD_COUNT = minOf(4, Runtime.getRuntime().availableProcessors())
