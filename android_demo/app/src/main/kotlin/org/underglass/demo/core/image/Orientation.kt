package org.underglass.demo.core.image

/**
 * The transform that displays an image: a rotation, followed by an optional horizontal flip.
 *
 * It is applied only after restoration, because the panel's blur is asymmetric and fixed relative to the sensor.
 *
 * @property degrees The clockwise rotation: 0, 90, 180 or 270.
 * @property isMirrored Whether the rotated image is flipped left to right.
 */
data class Orientation(val degrees: Int = 0, val isMirrored: Boolean = false) {
    /** Returns the size that an image of [size] has after this transform. */
    fun transformSize(size: Size): Size = if (degrees % 180 == 0) size else Size(size.height, size.width)

    companion object {
        /**
         * Returns the clockwise rotation in degrees that makes a front camera's frame upright.
         *
         * @param sensorDegrees The camera's `SENSOR_ORIENTATION`.
         * @param displayRotation The value of `Display.getRotation()`, in units of 90 degrees.
         */
        fun computeFrontCameraRotation(sensorDegrees: Int, displayRotation: Int): Int =
            (sensorDegrees + 90 * displayRotation) % 360

        /** Returns the transform for the EXIF orientation [tagValue], or the identity if it is not in 2..8. */
        fun fromExif(tagValue: Int): Orientation =
            when (tagValue) {
                2 -> Orientation(0, isMirrored = true)
                3 -> Orientation(180)
                4 -> Orientation(180, isMirrored = true)
                5 -> Orientation(90, isMirrored = true)
                6 -> Orientation(90)
                7 -> Orientation(270, isMirrored = true)
                8 -> Orientation(270)
                else -> Orientation()
            }
    }
}
