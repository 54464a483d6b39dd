package org.underglass.demo.core.image

import kotlin.math.log10
import kotlin.math.min

/** The PSNR of identical data in dB, as in `imaging/metrics.py`. It is finite because JSON has no infinity. */
const val MAX_PSNR_DB = 140.0

/**
 * Converts a mean squared error to a peak signal-to-noise ratio (PSNR).
 *
 * @param meanSquaredError The error, in the squared unit of [peakValue].
 * @param peakValue The full-scale value of the signal.
 * @return The PSNR in dB, at most [MAX_PSNR_DB], or 0 if the error is infinite or NaN.
 */
fun convertMseToPsnr(meanSquaredError: Double, peakValue: Double): Double {
    if (!meanSquaredError.isFinite()) return 0.0
    return min(10 * log10(peakValue * peakValue / meanSquaredError), MAX_PSNR_DB)
}
