package org.underglass.demo.core.image

import kotlin.math.pow

/**
 * The transfer function of a panel's images, as 8-bit lookup tables. The camera and the display use sRGB.
 *
 * @param fromSrgb Converts an sRGB value in 0..1 to this encoding.
 * @param toSrgb Converts a value of this encoding in 0..1 to sRGB.
 */
enum class Encoding(fromSrgb: (Double) -> Double, toSrgb: (Double) -> Double) {
    LINEAR(::convertSrgbToLinear, ::convertLinearToSrgb),
    SRGB({ it }, { it });

    /** The code value in this encoding, indexed by the sRGB code value. */
    val fromSrgbTable = buildLookupTable(fromSrgb)

    /** The sRGB code value, indexed by the code value in this encoding. */
    val toSrgbTable = buildLookupTable(toSrgb)
}

/** Returns the linear intensity of the sRGB [value]. Both are in 0..1. */
fun convertSrgbToLinear(value: Double): Double =
    if (value <= 0.04045) value / 12.92 else ((value + 0.055) / 1.055).pow(2.4)

private fun convertLinearToSrgb(value: Double): Double =
    if (value <= 0.0031308) value * 12.92 else 1.055 * value.pow(1 / 2.4) - 0.055

private fun buildLookupTable(convert: (Double) -> Double) =
    IntArray(256) { codeValue -> Math.rint(255 * convert(codeValue / 255.0)).toInt() }
