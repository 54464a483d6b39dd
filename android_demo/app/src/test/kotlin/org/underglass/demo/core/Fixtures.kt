package org.underglass.demo.core

import java.io.File
import java.nio.ByteBuffer
import kotlin.math.abs
import org.json.JSONArray
import org.json.JSONObject
import org.underglass.demo.core.face.Face
import org.underglass.demo.core.face.Point
import org.underglass.demo.core.image.Encoding
import org.underglass.demo.core.image.RgbImage
import org.underglass.demo.core.image.Size
import org.underglass.demo.core.image.YuvConverter
import org.underglass.demo.core.image.YuvFrame
import org.underglass.demo.core.image.convertMseToPsnr
import org.underglass.demo.core.inference.Catalog
import org.underglass.demo.core.inference.FileSource
import org.underglass.demo.core.inference.GoldenData
import org.underglass.demo.core.inference.Network

val BUILD_DIRECTORY = File("android_demo/build")

/** The output directory of `test_support/vectors.py`. */
val VECTORS_DIRECTORY = File(BUILD_DIRECTORY, "vectors")

/** The test vectors: seeded inputs, with the outputs of the Python code. */
val VECTORS = JSONObject(File(VECTORS_DIRECTORY, "vectors.json").readText())

/** The vector of a portrait at each stage from camera frame to restored still. */
val SELFIE_VECTOR: JSONObject = VECTORS.getJSONObject("selfie")
val BUNDLED_CATALOG by lazy { Catalog(FileSource.fromDirectory(File(BUILD_DIRECTORY, "assets"))) }
val TOLED_PANEL by lazy { BUNDLED_CATALOG.panels.single { it.name == "toled" } }

/** Returns the golden data in the subdirectory [directoryName] of the test vectors. */
fun loadGoldenData(directoryName: String) = GoldenData(FileSource.fromDirectory(File(VECTORS_DIRECTORY, directoryName)))

/** Returns the array of objects at [key]. */
fun JSONObject.getObjects(key: String): List<JSONObject> = getJSONArray(key).run { List(length(), ::getJSONObject) }

/** Returns the array of numbers at [key]. */
fun JSONObject.getDoubles(key: String): List<Double> = getJSONArray(key).run { List(length(), ::getDouble) }

/** Returns the width and height in the array at [key]. */
fun JSONObject.getSize(key: String = "size"): Size = getJSONArray(key).run { Size(getInt(0), getInt(1)) }

private fun JSONObject.readFileBytes() = File(VECTORS_DIRECTORY, getString("file")).readBytes()

/** Returns the image that this image entry describes. */
fun JSONObject.loadImage() = RgbImage(getSize(), readFileBytes())

/** Returns the image that the image entry at [key] describes. */
fun JSONObject.loadImage(key: String) = getJSONObject(key).loadImage()

/** Returns the face whose landmarks are this array's pairs of x and y. */
fun JSONArray.toFace() = Face(List(length()) { getJSONArray(it).run { Point(getDouble(0), getDouble(1)) } })

private fun RgbImage.computeAbsoluteErrors(other: RgbImage): IntArray {
    check(size == other.size) { "cannot compare images of sizes $size and ${other.size}" }
    return IntArray(rgb.size) { abs((rgb[it].toInt() and 255) - (other.rgb[it].toInt() and 255)) }
}

/** Returns the largest absolute difference from [other], in code values. */
fun RgbImage.computeMaxError(other: RgbImage): Int = computeAbsoluteErrors(other).max()

/** Returns the PSNR against [other], in dB. */
fun RgbImage.computePsnr(other: RgbImage): Double {
    val squaredErrorSum = computeAbsoluteErrors(other).sumOf { it.toDouble() * it }
    return convertMseToPsnr(squaredErrorSum / rgb.size, peakValue = 255.0)
}

/** One YUV plane in a [buffer], with its [rowStride] and [pixelStride] in bytes. */
class PlaneBuffer(val buffer: ByteBuffer, val rowStride: Int, val pixelStride: Int)

/**
 * Loads this vector's YUV planes in a layout that a camera may use. The gaps hold garbage.
 *
 * @param rowPadding The number of unused bytes after each row but the last.
 * @param chromaPixelStride The distance between chroma samples: 1 for planar, 2 for interleaved.
 * @return The Y, U and V planes.
 */
fun JSONObject.loadPlanes(rowPadding: Int, chromaPixelStride: Int): List<PlaneBuffer> =
    listOf("y", "u", "v").map { key ->
        val entry = getJSONObject(key)
        val samples = entry.readFileBytes()
        val (width, height) = entry.getSize()
        val pixelStride = if (key == "y") 1 else chromaPixelStride
        val rowStride = width * pixelStride + rowPadding
        val byteCount = (height - 1) * rowStride + (width - 1) * pixelStride + 1
        val bytes = ByteArray(byteCount) { (it * 37).toByte() }
        for (y in 0 until height) {
            for (x in 0 until width) bytes[y * rowStride + x * pixelStride] = samples[y * width + x]
        }
        PlaneBuffer(ByteBuffer.wrap(bytes), rowStride, pixelStride)
    }

/** Returns this vector's planes as a frame, with the layout that [rowPadding] and [chromaPixelStride] select. */
fun JSONObject.loadFrame(rowPadding: Int = 0, chromaPixelStride: Int = 1): YuvFrame {
    val frame = YuvFrame()
    frame.size = getJSONObject("y").getSize()
    for ((plane, source) in listOf(frame.y, frame.u, frame.v).zip(loadPlanes(rowPadding, chromaPixelStride))) {
        plane.copyFrom(source.buffer, source.rowStride, source.pixelStride)
    }
    return frame
}

/** Returns this frame converted to an image of [targetSize] in [encoding]. */
fun YuvFrame.convertToRgb(targetSize: Size = size, encoding: Encoding = Encoding.SRGB): RgbImage {
    val image = RgbImage(targetSize)
    YuvConverter(size, targetSize, encoding).convertFrame(this, image)
    return image
}

/**
 * Wraps a network to inject a failure.
 *
 * @param network The wrapped network.
 * @property executionPlanLength The plan length to report.
 * @param afterInference Receives [network] after each inference, to corrupt its outputs or to throw.
 */
class InterceptedNetwork(
    private val network: Network,
    override val executionPlanLength: Int = network.executionPlanLength,
    private val afterInference: (Network) -> Unit = {},
) : Network by network {
    var isClosed = false

    override fun runInference() {
        network.runInference()
        afterInference(network)
    }

    override fun close() {
        isClosed = true
        network.close()
    }
}
