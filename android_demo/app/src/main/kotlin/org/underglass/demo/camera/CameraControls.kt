package org.underglass.demo.camera

import android.hardware.camera2.CameraCharacteristics
import android.hardware.camera2.CameraMetadata
import android.hardware.camera2.CaptureRequest
import android.hardware.camera2.CaptureResult
import android.hardware.camera2.params.TonemapCurve
import org.underglass.demo.core.image.convertSrgbToLinear

/**
 * Sets the controls of a capture request, as far as the camera supports them.
 *
 * A panel's calibration is valid only for the image processing with which it was captured. Calibration and restoration
 * therefore both use minimal processing: no noise reduction, sharpening or optical stabilization, and the sRGB tone
 * curve instead of the vendor's.
 *
 * @param characteristics The camera's capabilities.
 * @param useMinimalProcessing True for minimal processing, false for the camera's defaults.
 */
class CameraControls(private val characteristics: CameraCharacteristics, private val useMinimalProcessing: Boolean) {
    private val canDisableNoiseReduction =
        supportsMode(
            CameraCharacteristics.NOISE_REDUCTION_AVAILABLE_NOISE_REDUCTION_MODES,
            CameraMetadata.NOISE_REDUCTION_MODE_OFF,
        )
    private val canDisableSharpening =
        supportsMode(CameraCharacteristics.EDGE_AVAILABLE_EDGE_MODES, CameraMetadata.EDGE_MODE_OFF)
    private val canLockExposure = characteristics[CameraCharacteristics.CONTROL_AE_LOCK_AVAILABLE] == true
    private val canLockWhiteBalance = characteristics[CameraCharacteristics.CONTROL_AWB_LOCK_AVAILABLE] == true
    private val tonemapMode =
        listOf(CameraMetadata.TONEMAP_MODE_PRESET_CURVE, CameraMetadata.TONEMAP_MODE_CONTRAST_CURVE).firstOrNull {
            supportsMode(CameraCharacteristics.TONEMAP_AVAILABLE_TONE_MAP_MODES, it)
        }
    private val autofocusMode =
        listOf(CameraMetadata.CONTROL_AF_MODE_CONTINUOUS_PICTURE, CameraMetadata.CONTROL_AF_MODE_AUTO).firstOrNull {
            supportsMode(CameraCharacteristics.CONTROL_AF_AVAILABLE_MODES, it)
        }

    /** False for a fixed-focus lens. */
    val hasAutofocus = autofocusMode != null

    /** The controls that calibration needs and this camera lacks, as phrases that follow "This camera cannot". */
    val unsupportedControls: List<String> = buildList {
        if (!canLockExposure) add("lock exposure")
        if (!canLockWhiteBalance) add("lock white balance")
        if (!canDisableNoiseReduction) add("disable noise reduction")
        if (!canDisableSharpening) add("disable sharpening")
        if (tonemapMode == null) add("use a fixed tone curve")
    }

    /** Sets the controls on [request]. If [isLocked] is true, exposure and white balance are locked. */
    fun configureRequest(request: CaptureRequest.Builder, isLocked: Boolean) {
        request[CaptureRequest.CONTROL_AF_MODE] = autofocusMode ?: CameraMetadata.CONTROL_AF_MODE_OFF
        if (canLockExposure) request[CaptureRequest.CONTROL_AE_LOCK] = isLocked
        if (canLockWhiteBalance) request[CaptureRequest.CONTROL_AWB_LOCK] = isLocked
        // Each of these would shift the image relative to the panel.
        request[CaptureRequest.CONTROL_VIDEO_STABILIZATION_MODE] = CameraMetadata.CONTROL_VIDEO_STABILIZATION_MODE_OFF
        request[CaptureRequest.SCALER_ROTATE_AND_CROP] = CameraMetadata.SCALER_ROTATE_AND_CROP_NONE
        if (useMinimalProcessing) disableProcessing(request)
    }

    /** Returns whether exposure, white balance and focus were locked for [result]. An unreported state counts. */
    fun areLocksEngaged(result: CaptureResult): Boolean {
        fun hasState(key: CaptureResult.Key<Int>, vararg expectedStates: Int): Boolean {
            val state = result[key] ?: return true
            return state in expectedStates
        }

        val isExposureLocked = hasState(CaptureResult.CONTROL_AE_STATE, CameraMetadata.CONTROL_AE_STATE_LOCKED)
        val isWhiteBalanceLocked = hasState(CaptureResult.CONTROL_AWB_STATE, CameraMetadata.CONTROL_AWB_STATE_LOCKED)
        val isFocusLocked =
            hasState(
                CaptureResult.CONTROL_AF_STATE,
                CameraMetadata.CONTROL_AF_STATE_FOCUSED_LOCKED,
                CameraMetadata.CONTROL_AF_STATE_NOT_FOCUSED_LOCKED,
            )
        return (isExposureLocked || !canLockExposure) &&
            (isWhiteBalanceLocked || !canLockWhiteBalance) &&
            (isFocusLocked || !hasAutofocus)
    }

    private fun disableProcessing(request: CaptureRequest.Builder) {
        request[CaptureRequest.LENS_OPTICAL_STABILIZATION_MODE] = CameraMetadata.LENS_OPTICAL_STABILIZATION_MODE_OFF
        if (canDisableNoiseReduction) {
            request[CaptureRequest.NOISE_REDUCTION_MODE] = CameraMetadata.NOISE_REDUCTION_MODE_OFF
        }
        if (canDisableSharpening) request[CaptureRequest.EDGE_MODE] = CameraMetadata.EDGE_MODE_OFF
        if (tonemapMode == null) return
        request[CaptureRequest.TONEMAP_MODE] = tonemapMode
        if (tonemapMode == CameraMetadata.TONEMAP_MODE_PRESET_CURVE) {
            request[CaptureRequest.TONEMAP_PRESET_CURVE] = CameraMetadata.TONEMAP_PRESET_CURVE_SRGB
        } else {
            request[CaptureRequest.TONEMAP_CURVE] = createSrgbCurve()
        }
    }

    /** Returns the sRGB curve. Its points are evenly spaced in the output, to resolve the steep part near black. */
    private fun createSrgbCurve(): TonemapCurve {
        val points = FloatArray(2 * CURVE_POINT_COUNT)
        for (index in 0 until CURVE_POINT_COUNT) {
            val srgbValue = index / (CURVE_POINT_COUNT - 1.0)
            points[2 * index] = convertSrgbToLinear(srgbValue).toFloat()
            points[2 * index + 1] = srgbValue.toFloat()
        }
        return TonemapCurve(points, points, points)
    }

    private fun supportsMode(key: CameraCharacteristics.Key<IntArray>, mode: Int) =
        characteristics[key]?.contains(mode) == true

    private companion object {
        /** Every camera that supports a custom tone curve accepts at least this many points. */
        const val CURVE_POINT_COUNT = 64
    }
}
