package org.underglass.demo.core.image

import kotlin.math.abs

/** Selects a stream size from a camera's supported sizes. Each function requires at least one supported size. */
object StreamSizes {
    /** The preview model processes a quarter of the calibrated pixel count, so a larger size slows every frame. */
    private const val MAX_CALIBRATION_PIXELS = 4_200_000
    private const val ASPECT_RATIO_TOLERANCE = 0.02

    /**
     * Selects the stream size for restoring with a panel.
     *
     * Only uncropped sizes and sizes with the panel's aspect ratio are candidates. Any other may have a smaller field
     * of view than the panel was calibrated for, at another scale.
     *
     * @param supportedSizes The camera's output sizes.
     * @param sensorSize The size at which the panel was calibrated.
     * @return The smallest candidate that covers [sensorSize], or the largest candidate if none does.
     */
    fun selectForPanel(supportedSizes: List<Size>, sensorSize: Size): Size {
        val candidates = supportedSizes.filter { it.matchesAspectRatio(sensorSize) } + filterUncropped(supportedSizes)
        val coveringSizes = candidates.filter { it.width >= sensorSize.width && it.height >= sensorSize.height }
        return coveringSizes.minByOrNull { it.pixelCount } ?: candidates.maxBy { it.pixelCount }
    }

    /** Returns the [supportedSizes] that show the full sensor, largest first. The others are crops of it. */
    fun filterUncropped(supportedSizes: List<Size>): List<Size> {
        val fullSize = supportedSizes.maxBy { it.pixelCount }
        return supportedSizes
            .filter { size ->
                val relativeAspectRatio = size.width.toDouble() * fullSize.height / (size.height * fullSize.width)
                abs(relativeAspectRatio - 1) < ASPECT_RATIO_TOLERANCE
            }
            .sortedByDescending { it.pixelCount }
    }

    /** Returns the largest uncropped of [supportedSizes] up to 4.2 megapixels, or the smallest if all are larger. */
    fun selectForCalibration(supportedSizes: List<Size>): Size {
        val uncroppedSizes = filterUncropped(supportedSizes)
        return uncroppedSizes.firstOrNull { it.pixelCount <= MAX_CALIBRATION_PIXELS } ?: uncroppedSizes.last()
    }
}
