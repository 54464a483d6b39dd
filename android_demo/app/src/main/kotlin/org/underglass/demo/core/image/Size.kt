package org.underglass.demo.core.image

import kotlin.math.abs
import kotlin.math.max

/** The [width] and [height] of an image, in pixels. */
data class Size(val width: Int, val height: Int) {
    val pixelCount: Int
        get() = width * height

    /** Returns whether this is [sensorSize] scaled uniformly. Scaling rounds each side, so one pixel is tolerated. */
    fun matchesAspectRatio(sensorSize: Size): Boolean {
        val crossProduct = width.toLong() * sensorSize.height - height.toLong() * sensorSize.width
        return abs(crossProduct) < max(sensorSize.width, sensorSize.height)
    }

    override fun toString() = "${width}x$height"
}
