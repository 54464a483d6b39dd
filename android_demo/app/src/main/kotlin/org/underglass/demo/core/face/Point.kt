package org.underglass.demo.core.face

import kotlin.math.hypot

/**
 * The complex number [x] + i[y], which represents either a position or a scale with a rotation.
 *
 * Positions are in pixels, with the center of the first pixel at (0.5, 0.5).
 */
data class Point(val x: Double, val y: Double) {
    constructor(x: Number, y: Number) : this(x.toDouble(), y.toDouble())

    /** The distance from the origin. */
    val magnitude: Double
        get() = hypot(x, y)

    /** Returns the sum with [other]. */
    operator fun plus(other: Point) = Point(x + other.x, y + other.y)

    /** Returns the difference from [other]. */
    operator fun minus(other: Point) = Point(x - other.x, y - other.y)

    /** Returns the complex product with [other], which scales and rotates this point about the origin. */
    operator fun times(other: Point) = Point(x * other.x - y * other.y, x * other.y + y * other.x)

    /** Returns this point scaled by [factor]. */
    operator fun times(factor: Double) = Point(x * factor, y * factor)

    /** Returns this point rotated clockwise by [rot90Count] x 90 degrees within a square of side [squareSize]. */
    fun rotateClockwise(rot90Count: Int, squareSize: Int): Point {
        if (rot90Count.mod(4) == 0) return this
        return Point(squareSize - y, x).rotateClockwise(rot90Count - 1, squareSize)
    }
}

/** Returns the mean of these points. The list must not be empty. */
fun List<Point>.computeCentroid(): Point = reduce(Point::plus) * (1.0 / size)

/**
 * The similarity transform `scaleRotation * point + translation`, in complex arithmetic.
 *
 * @property scaleRotation Its magnitude is the scale, and its argument is the rotation angle.
 * @property translation The offset that is added last.
 */
class SimilarityTransform(val scaleRotation: Point, val translation: Point) {
    /** Returns [point] after this transform. */
    fun transformPoint(point: Point): Point = scaleRotation * point + translation

    companion object {
        /** Returns the transform that maps the [source] points to the [target] points with the least squared error. */
        fun fitPoints(source: List<Point>, target: List<Point>): SimilarityTransform {
            val sourceCentroid = source.computeCentroid()
            val centeredSource = source.map { it - sourceCentroid }
            val conjugates = centeredSource.map { Point(it.x, -it.y) }
            val innerProduct = conjugates.zip(target) { conjugate, point -> conjugate * point }.reduce(Point::plus)
            val squaredNorm = centeredSource.sumOf { it.x * it.x + it.y * it.y }
            val scaleRotation = innerProduct * (1 / squaredNorm)
            return SimilarityTransform(scaleRotation, target.computeCentroid() - scaleRotation * sourceCentroid)
        }
    }
}
