package org.underglass.demo.core.inference

import java.util.Random
import org.underglass.demo.core.image.RgbImage
import org.underglass.demo.core.image.Size

/**
 * Restores frames of one size in reusable buffers, optionally after simulating the panel's degradation.
 *
 * @param size The size of the frames and of both networks' images.
 * @param restorationNetwork The network that restores a capture.
 * @param simulationNetwork The network that degrades a clean frame, or null if the frames are real captures.
 * @param seed The seed of the simulated sensor noise.
 */
class FrameRestorer(
    size: Size,
    private val restorationNetwork: Network,
    private val simulationNetwork: Network?,
    seed: Long = 0,
) {
    /** The input, which the caller fills in the panel's encoding. Simulation overwrites it with the degraded frame. */
    val capture = RgbImage(size)

    /** The output of the last call to [restoreFrame]. */
    val restored = RgbImage(size)

    /** The inference time of the last restoration, in nanoseconds. */
    var restorationNanos = 0L
        private set

    /** The inference time of the last simulation, in nanoseconds. */
    var simulationNanos = 0L
        private set

    private val random = Random(seed)

    /** Quantized Gaussian noise. Each frame copies it from a random offset, which is cheaper than sampling it. */
    private val noisePool = if (simulationNetwork != null) generateNoisePool() else null

    /** Degrades [capture] in place if there is a simulation network, then restores it into [restored]. */
    fun restoreFrame() {
        if (simulationNetwork != null) {
            simulationNetwork.inputs[1].put(noisePool!!, random.nextInt(NOISE_OFFSET_COUNT), capture.rgb.size)
            simulationNanos = runNetwork(simulationNetwork, capture)
        }
        restorationNanos = runNetwork(restorationNetwork, restored)
    }

    /** Runs [network] on [capture], writes [output], and returns the inference time in nanoseconds. */
    private fun runNetwork(network: Network, output: RgbImage): Long {
        network.inputs[0].put(capture.rgb)
        val startNanos = System.nanoTime()
        network.runInference()
        val elapsedNanos = System.nanoTime() - startNanos
        network.outputs[0].get(output.rgb)
        return elapsedNanos
    }

    private fun generateNoisePool(): ByteArray {
        val samples =
            ByteArray(GAUSSIAN_SAMPLE_COUNT) {
                Math.round(NOISE_ZERO_POINT + NOISE_STD * random.nextGaussian()).coerceIn(0, 255).toByte()
            }
        return ByteArray(capture.rgb.size + NOISE_OFFSET_COUNT) { samples[random.nextInt(samples.size)] }
    }

    private companion object {
        // The quantization of the simulator's noise input: the code values of the mean and of one standard deviation.
        const val NOISE_ZERO_POINT = 128
        const val NOISE_STD = 32

        const val GAUSSIAN_SAMPLE_COUNT = 1 shl 16
        const val NOISE_OFFSET_COUNT = 1 shl 18
    }
}
