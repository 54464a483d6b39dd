package org.underglass.demo.core.inference

import java.nio.ByteBuffer
import java.nio.ByteOrder
import org.tensorflow.lite.Delegate
import org.tensorflow.lite.Interpreter

/** A loaded model with its tensor buffers. Use and close it on the thread that loaded it. */
interface Network : AutoCloseable {
    /** One buffer for each input tensor, in the model file's order. */
    val inputs: List<ByteBuffer>

    /** One buffer for each output tensor, in the model file's order. */
    val outputs: List<ByteBuffer>

    /** The number of nodes in the execution plan: one for each delegated partition and each undelegated operator. */
    val executionPlanLength: Int

    /** Runs the model on the full contents of [inputs], writes [outputs], and leaves every buffer at position 0. */
    fun runInference()
}

/**
 * A [Network] on the TensorFlow Lite interpreter.
 *
 * @param modelBuffer The contents of a `.tflite` file, in a direct buffer.
 * @param threadCount The number of CPU threads.
 * @param delegate The accelerator's delegate, which this object then owns and closes. Null selects XNNPACK on the CPU.
 * @throws IllegalArgumentException If the runtime or the delegate rejects the model.
 */
class TfliteNetwork(modelBuffer: ByteBuffer, threadCount: Int, private val delegate: Delegate? = null) : Network {
    private val interpreter =
        try {
            // With XNNPACK enabled, operators that the delegate rejects would still appear to be delegated.
            val options = Interpreter.Options().setNumThreads(threadCount).setUseXNNPACK(delegate == null)
            if (delegate != null) options.addDelegate(delegate)
            Interpreter(modelBuffer, options)
        } catch (error: Throwable) {
            delegate?.close()
            throw error
        }

    override val inputs =
        List(interpreter.inputTensorCount) { allocateDirectBuffer(interpreter.getInputTensor(it).numBytes()) }
    override val outputs =
        List(interpreter.outputTensorCount) { allocateDirectBuffer(interpreter.getOutputTensor(it).numBytes()) }

    private val inputArray = inputs.toTypedArray<Any>()
    private val outputsByIndex: Map<Int, Any> = outputs.indices.associateWith { outputs[it] }

    override val executionPlanLength: Int
        get() {
            // The method is package-private in the Java API.
            val method = Interpreter::class.java.superclass.getDeclaredMethod("getExecutionPlanLength")
            method.isAccessible = true
            return method.invoke(interpreter) as Int
        }

    override fun runInference() {
        rewindBuffers()
        interpreter.runForMultipleInputsOutputs(inputArray, outputsByIndex)
        rewindBuffers()
    }

    private fun rewindBuffers() {
        // Indexed loops allocate no iterator for each frame.
        for (index in inputs.indices) inputs[index].rewind()
        for (index in outputs.indices) outputs[index].rewind()
    }

    override fun close() {
        interpreter.close()
        delegate?.close()
    }
}

/** Returns a direct buffer of [byteCount] bytes in native byte order, as the interpreter requires. */
fun allocateDirectBuffer(byteCount: Int): ByteBuffer =
    ByteBuffer.allocateDirect(byteCount).order(ByteOrder.nativeOrder())
