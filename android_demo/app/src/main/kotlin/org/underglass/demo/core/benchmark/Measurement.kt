package org.underglass.demo.core.benchmark

import org.json.JSONArray
import org.json.JSONObject

/**
 * The device's thermal state.
 *
 * @property status The name of Android's thermal status, from `none` to `shutdown`.
 * @property headroom Android's thermal headroom, where 1 is severe throttling. Null if the device does not report it.
 */
data class ThermalState(val status: String, val headroom: Double?)

/**
 * One interval of a sustained run, in which a model runs continuously to reveal thermal throttling.
 *
 * @property endSeconds The end of the interval, from the start of the sustained run.
 * @property runCount The number of inferences in the interval.
 * @property medianMs Their median latency.
 * @property thermalState The thermal state at the end of the interval.
 */
data class SustainedInterval(
    val endSeconds: Double,
    val runCount: Int,
    val medianMs: Double,
    val thermalState: ThermalState,
)

/**
 * The benchmark result of one model on one accelerator. A value that has not been measured is null.
 *
 * @property acceleratorName `NPU`, `GPU` or `CPU`.
 * @property startupMs The time to load and compile the model and run it once.
 * @property peakMemoryMb The peak increase of resident memory during loading and two inferences.
 * @property psnrDb The PSNR of the output against the host's.
 * @property executionPlanLength The number of delegated partitions and undelegated operators.
 * @property medianMs The median latency.
 * @property p95Ms The 95th percentile of the latency.
 * @property sustainedIntervals The completed intervals of the sustained run.
 * @property errorMessage Why the measurement stopped, or null if there was no error.
 */
data class Measurement(
    val acceleratorName: String,
    val startupMs: Double? = null,
    val peakMemoryMb: Double? = null,
    val psnrDb: Double? = null,
    val executionPlanLength: Int? = null,
    val medianMs: Double? = null,
    val p95Ms: Double? = null,
    val sustainedIntervals: List<SustainedInterval> = emptyList(),
    val errorMessage: String? = null,
) {
    /** Returns the single-line JSON that `bench/android/benchmark.py` parses. Null values are omitted. */
    fun toJson(): String {
        val intervals =
            sustainedIntervals.map { interval ->
                JSONObject()
                    .put("seconds", interval.endSeconds)
                    .put("runs", interval.runCount)
                    .put("median_ms", interval.medianMs)
                    .put("thermal", interval.thermalState.status)
                    .putOpt("headroom", interval.thermalState.headroom)
            }
        return JSONObject()
            .put("accelerator", acceleratorName)
            .putOpt("start_ms", startupMs)
            .putOpt("peak_mb", peakMemoryMb)
            .putOpt("agreement_db", psnrDb)
            .putOpt("steps", executionPlanLength)
            .putOpt("median_ms", medianMs)
            .putOpt("p95_ms", p95Ms)
            .put("sustained", JSONArray(intervals))
            .putOpt("fault", errorMessage)
            .toString()
    }
}
