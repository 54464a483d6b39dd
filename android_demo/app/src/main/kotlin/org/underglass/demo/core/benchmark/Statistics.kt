package org.underglass.demo.core.benchmark

import kotlin.math.min

/** Returns the [percent] percentile (0..100) of the non-empty [values], interpolated linearly as in NumPy. */
fun computePercentile(values: List<Double>, percent: Double): Double {
    val sortedValues = values.sorted()
    val rank = percent / 100 * sortedValues.lastIndex
    val lowerIndex = rank.toInt()
    val lowerValue = sortedValues[lowerIndex]
    val upperValue = sortedValues[min(lowerIndex + 1, sortedValues.lastIndex)]
    return lowerValue + (upperValue - lowerValue) * (rank - lowerIndex)
}

/** Averages the preview's frame rate and inference times over intervals of half a second. */
class FrameRateMeter {
    /** The frame rate of the last complete interval. */
    var framesPerSecond = 0.0
        private set

    /** The mean restoration time of the last complete interval. */
    var restorationMs = 0.0
        private set

    /** The mean simulation time of the last complete interval. */
    var simulationMs = 0.0
        private set

    private var intervalStartNanos = NOT_STARTED
    private var frameCount = 0
    private var totalRestorationNanos = 0L
    private var totalSimulationNanos = 0L

    /** Discards the current interval. Call it when the stream pauses, so that the pause is not counted as a frame. */
    fun resetInterval() = startInterval(NOT_STARTED)

    /**
     * Records one frame. The first frame after a reset only starts the interval.
     *
     * @param timestampNanos The monotonic time at which the frame was completed.
     * @param restorationNanos The frame's restoration time.
     * @param simulationNanos The frame's simulation time.
     * @return True if the frame completed an interval, which updates the averages.
     */
    fun recordFrame(timestampNanos: Long, restorationNanos: Long, simulationNanos: Long): Boolean {
        if (intervalStartNanos < 0) {
            intervalStartNanos = timestampNanos
            return false
        }
        frameCount += 1
        totalRestorationNanos += restorationNanos
        totalSimulationNanos += simulationNanos
        val elapsedNanos = timestampNanos - intervalStartNanos
        if (elapsedNanos < INTERVAL_NANOS) return false
        framesPerSecond = frameCount * 1e9 / elapsedNanos
        restorationMs = totalRestorationNanos / 1e6 / frameCount
        simulationMs = totalSimulationNanos / 1e6 / frameCount
        startInterval(timestampNanos)
        return true
    }

    private fun startInterval(startNanos: Long) {
        intervalStartNanos = startNanos
        frameCount = 0
        totalRestorationNanos = 0
        totalSimulationNanos = 0
    }

    private companion object {
        const val NOT_STARTED = -1L
        const val INTERVAL_NANOS = 500_000_000L
    }
}
