package org.underglass.demo.core.inference

import java.nio.ByteBuffer
import java.nio.ByteOrder
import kotlin.math.min
import org.underglass.demo.core.image.convertMseToPsnr

/**
 * A model with a fixed test input and a strided sample of the output that the host computed for it.
 *
 * The host is the computer on which `bench/android/golden_data.py` wrote the files.
 *
 * @param files A directory with `model.tflite`, `probe.json`, and an `inputN` or `outputN` file for each tensor.
 */
class GoldenData(private val files: FileSource) {
    private val metadata = files.readJson("probe.json")

    /** The SHA-256 of the model file, in hexadecimal. */
    val modelSha256: String = metadata.getString("sha256")
    val operatorCount = metadata.getInt("operators")

    /** The lowest PSNR against the host's output at which an accelerator is accepted. */
    val minPsnrDb = metadata.getDouble("least_db")

    /** Returns the contents of the `.tflite` file. */
    fun readModel(): ByteBuffer = files.readFile("model.tflite")

    /** Fills each input of [network] with the test input, by repeating the stored pattern. */
    fun fillInputs(network: Network) {
        for ((index, input) in network.inputs.withIndex()) {
            val pattern = files.readFile("input$index")
            input.rewind()
            while (input.hasRemaining()) {
                pattern.rewind()
                pattern.limit(min(pattern.capacity(), input.remaining()))
                input.put(pattern)
            }
            input.rewind()
        }
    }

    /** Returns the lowest PSNR in dB of any output of [network] against the host's. Run it on the test input first. */
    fun computeWorstPsnr(network: Network): Double =
        network.outputs.indices.minOf { index -> computeOutputPsnr(index, network.outputs[index]) }

    private fun computeOutputPsnr(outputIndex: Int, actual: ByteBuffer): Double {
        val outputMetadata = metadata.getJSONArray("outputs").getJSONObject(outputIndex)
        val dataType = DataType.valueOf(outputMetadata.getString("type").uppercase())
        val stride = outputMetadata.getInt("stride")
        val expected = files.readFile("output$outputIndex").order(ByteOrder.LITTLE_ENDIAN)
        val sampleCount = expected.capacity() / dataType.byteCount
        var squaredErrorSum = 0.0
        for (index in 0 until sampleCount) {
            val error = dataType.readValue(actual, index * stride) - dataType.readValue(expected, index)
            squaredErrorSum += error * error
        }
        return convertMseToPsnr(squaredErrorSum / sampleCount.coerceAtLeast(1), outputMetadata.getDouble("peak"))
    }

    private enum class DataType(val byteCount: Int) {
        UINT8(1),
        INT8(1),
        BOOL(1),
        INT16(2),
        INT32(4),
        INT64(8),
        FLOAT32(4);

        fun readValue(buffer: ByteBuffer, index: Int): Double =
            when (this) {
                UINT8,
                BOOL -> (buffer.get(index).toInt() and 255).toDouble()
                INT8 -> buffer.get(index).toDouble()
                INT16 -> buffer.getShort(index * byteCount).toDouble()
                INT32 -> buffer.getInt(index * byteCount).toDouble()
                INT64 -> buffer.getLong(index * byteCount).toDouble()
                FLOAT32 -> buffer.getFloat(index * byteCount).toDouble()
            }
    }
}
