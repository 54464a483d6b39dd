package org.underglass.demo.core.benchmark

import java.util.concurrent.atomic.AtomicBoolean
import java.util.concurrent.atomic.AtomicLong
import kotlin.concurrent.thread
import org.underglass.demo.core.inference.Accelerator
import org.underglass.demo.core.inference.GoldenData
import org.underglass.demo.core.inference.Network
import org.underglass.demo.core.inference.validateAccelerator
import org.underglass.demo.core.util.formatRootCause

/** The device readings that a benchmark needs. */
interface DeviceMonitor {
    /** Returns the time of a monotonic clock, in nanoseconds. */
    fun getTimeNanos(): Long

    /** Returns the resident memory of this process, in bytes. It is called from more than one thread. */
    fun getResidentBytes(): Long

    /** Returns the current thermal state. */
    fun getThermalState(): ThermalState
}

/**
 * Measures a model's startup time, memory, accuracy and latency, for the benchmark screen and for `bench --android`.
 *
 * @param monitor The source of time, memory and thermal readings.
 * @param isCancelled Polled between timed inferences. Returning true ends the measurement early.
 */
class Benchmark(private val monitor: DeviceMonitor, private val isCancelled: () -> Boolean = { false }) {
    /**
     * Loads and validates a model, times it, and then runs it continuously. A rejected accelerator is not timed.
     *
     * @param goldenData The model with its test input and expected output.
     * @param accelerator The accelerator to measure.
     * @param runCount The number of timed inferences, or 0 for none.
     * @param sustainedSeconds The duration of the sustained run, or 0 for none.
     * @param onProgress Receives the cumulative result after each stage, so a crash or a disconnection loses only one.
     * @return The last result passed to [onProgress]. A failure is reported in its `errorMessage` and is not thrown.
     */
    fun measureModel(
        goldenData: GoldenData,
        accelerator: Accelerator,
        runCount: Int,
        sustainedSeconds: Int,
        onProgress: (Measurement) -> Unit,
    ): Measurement {
        var measurement = Measurement(accelerator.name)
        fun reportProgress(updated: Measurement) {
            onProgress(updated)
            measurement = updated
        }

        var loadedNetwork: Network? = null
        try {
            var startupMs = 0.0
            val peakBytes = measurePeakBytes {
                startupMs = measureMs { loadedNetwork = accelerator.loadNetwork(goldenData) }
                val network = loadedNetwork!!
                goldenData.fillInputs(network)
                // Some delegates compile the model during the first inference.
                startupMs += measureMs { network.runInference() }
                network.runInference()
            }
            val network = loadedNetwork!!
            val validation = validateAccelerator(accelerator, goldenData, network)
            reportProgress(
                measurement.copy(
                    startupMs = startupMs,
                    peakMemoryMb = peakBytes / 1e6,
                    psnrDb = validation.psnrDb,
                    executionPlanLength = validation.executionPlanLength,
                    errorMessage = validation.errorMessage,
                )
            )
            if (validation.errorMessage != null) return measurement

            val latenciesMs = measureLatencies(network, runCount)
            if (latenciesMs.isNotEmpty()) {
                val medianMs = computePercentile(latenciesMs, 50.0)
                val p95Ms = computePercentile(latenciesMs, 95.0)
                reportProgress(measurement.copy(medianMs = medianMs, p95Ms = p95Ms))
            }
            runSustained(network, sustainedSeconds) { interval ->
                reportProgress(measurement.copy(sustainedIntervals = measurement.sustainedIntervals + interval))
            }
        } catch (error: Throwable) { // A missing library throws an Error, not an Exception.
            reportProgress(measurement.copy(errorMessage = error.formatRootCause()))
        } finally {
            loadedNetwork?.close()
        }
        return measurement
    }

    private fun measureLatencies(network: Network, runCount: Int): List<Double> {
        val latenciesMs = mutableListOf<Double>()
        while (latenciesMs.size < runCount && !isCancelled()) {
            latenciesMs += measureMs { network.runInference() }
        }
        return latenciesMs
    }

    private fun runSustained(network: Network, durationSeconds: Int, onInterval: (SustainedInterval) -> Unit) {
        val startNanos = monitor.getTimeNanos()
        fun getElapsedSeconds() = (monitor.getTimeNanos() - startNanos) / 1e9

        while (getElapsedSeconds() < durationSeconds && !isCancelled()) {
            val endSeconds = minOf(getElapsedSeconds() + INTERVAL_SECONDS, durationSeconds.toDouble())
            val latenciesMs = mutableListOf<Double>()
            do {
                latenciesMs += measureMs { network.runInference() }
            } while (getElapsedSeconds() < endSeconds && !isCancelled())
            val elapsedSeconds = getElapsedSeconds()
            val medianMs = computePercentile(latenciesMs, 50.0)
            onInterval(SustainedInterval(elapsedSeconds, latenciesMs.size, medianMs, monitor.getThermalState()))
        }
    }

    private inline fun measureMs(block: () -> Unit): Double {
        val startNanos = monitor.getTimeNanos()
        block()
        return (monitor.getTimeNanos() - startNanos) / 1e6
    }

    /** Returns the peak increase of resident memory during [block], sampled by a thread as the host benchmark does. */
    private fun measurePeakBytes(block: () -> Unit): Long {
        System.gc()
        val initialBytes = monitor.getResidentBytes()
        val peakBytes = AtomicLong(initialBytes)
        val isFinished = AtomicBoolean()
        val samplerThread = thread {
            while (!isFinished.get()) {
                peakBytes.accumulateAndGet(monitor.getResidentBytes(), Math::max)
                Thread.sleep(MEMORY_SAMPLING_PERIOD_MS)
            }
        }
        try {
            block()
        } finally {
            isFinished.set(true)
            samplerThread.join()
        }
        return maxOf(peakBytes.get(), monitor.getResidentBytes()) - initialBytes
    }

    private companion object {
        const val INTERVAL_SECONDS = 5
        const val MEMORY_SAMPLING_PERIOD_MS = 2L
    }
}
