package org.underglass.demo.ui

import android.Manifest.permission.CAMERA
import android.app.Activity
import android.content.Intent
import android.content.pm.PackageManager.PERMISSION_GRANTED
import android.net.Uri
import android.os.Bundle
import android.provider.Settings
import android.view.Gravity
import android.view.ViewGroup.LayoutParams.MATCH_PARENT
import android.view.ViewGroup.LayoutParams.WRAP_CONTENT
import android.widget.FrameLayout
import org.underglass.demo.app
import org.underglass.demo.camera.CameraRequest
import org.underglass.demo.camera.FrontCamera
import org.underglass.demo.camera.StreamInfo
import org.underglass.demo.core.image.Orientation
import org.underglass.demo.core.image.YuvFrame

/**
 * The base of the activities with a camera preview. It handles the permission, the lifecycle and camera errors.
 *
 * A subclass changes its state only inside [updateState], which then opens or closes the camera to match
 * [cameraRequest] and refreshes the views.
 *
 * @param beforeLabel The caption of the preview's left side.
 * @param afterLabel The caption of the preview's right side.
 */
abstract class BaseCameraActivity(private val beforeLabel: String, private val afterLabel: String) : Activity() {
    protected lateinit var camera: FrontCamera
    protected lateinit var previewView: CompareView

    /** Holds [previewView] and the message overlay. A subclass adds it to its layout. */
    protected lateinit var previewContainer: FrameLayout

    /** The running stream, or null while there is none. */
    protected var streamInfo: StreamInfo? = null
        private set

    /** The request with which the camera is open or opening. */
    private var activeRequest: CameraRequest? = null
    private var isInForeground = false
    private var hasRequestedPermission = false
    private var cameraErrorMessage: String? = null
    private var sensorDegrees = 0

    private val overlayLabel by lazy { createLabel(textSizeSp = 16f).apply { gravity = Gravity.CENTER } }
    private val overlayButton by lazy { createButton(isPrimary = true, onClick = ::retryCameraAccess) }
    private val overlay by lazy {
        createColumn(overlayLabel, createRow(overlayButton)).apply { setBackgroundColor(SCRIM_COLOR) }
    }

    private val hasCameraPermission
        get() = checkSelfPermission(CAMERA) == PERMISSION_GRANTED

    /** The required camera configuration, or null to close the camera. A different instance reopens the camera. */
    protected abstract val cameraRequest: CameraRequest?

    /** The overlay's message while [cameraRequest] is null, or null for no overlay. */
    protected open val idleMessage: String? = null

    /** Handles [frame] on the preview thread. Of the frames that arrive during the call, only the last is kept. */
    protected abstract fun processFrame(frame: YuvFrame)

    /** Updates the subclass's views from its state, on the UI thread. */
    protected abstract fun updateViews()

    /** Called on the UI thread when the stream closes or reopens, which releases any camera locks. */
    protected abstract fun onStreamEnded()

    override fun onCreate(savedInstanceState: Bundle?) {
        super.onCreate(savedInstanceState)
        hasRequestedPermission = savedInstanceState != null
        val processLatestFrame = Runnable { camera.frames.acquireLatest()?.let(::processFrame) }
        camera =
            FrontCamera(
                this,
                onStreamStarted = { info ->
                    updateState {
                        streamInfo = if (activeRequest != null) info else null
                        sensorDegrees = info.sensorDegrees
                    }
                },
                onFrameAvailable = { app.previewHandler.post(processLatestFrame) },
                onCameraError = { reason -> updateState { cameraErrorMessage = reason } },
            )
        previewView = CompareView(this, beforeLabel, afterLabel)
        // These are allocated once because the provider is called for every frame.
        val mirroredOrientations = List(4) { Orientation(90 * it, isMirrored = true) }
        previewView.orientationProvider = { mirroredOrientations[getUprightRotation() / 90] }
        previewContainer = FrameLayout(this)
        previewContainer.addView(previewView)
        previewContainer.addView(overlay, FrameLayout.LayoutParams(MATCH_PARENT, WRAP_CONTENT, Gravity.CENTER))
    }

    override fun onResume() {
        super.onResume()
        updateState {
            isInForeground = true
            cameraErrorMessage = null
        }
        if (!hasCameraPermission && !hasRequestedPermission) requestCameraPermission()
    }

    override fun onPause() {
        updateState { isInForeground = false }
        super.onPause()
    }

    /** Retries the camera when this becomes the top activity, which has priority for it in split-screen mode. */
    override fun onTopResumedActivityChanged(isTopResumedActivity: Boolean) = updateState {
        if (isTopResumedActivity) cameraErrorMessage = null
    }

    override fun onRequestPermissionsResult(requestCode: Int, permissions: Array<out String>, grantResults: IntArray) =
        updateState {}

    /** Returns the clockwise rotation in degrees that makes a frame upright at the current display rotation. */
    protected fun getUprightRotation(): Int =
        Orientation.computeFrontCameraRotation(sensorDegrees, previewView.display.rotation)

    /** Runs [changeState] on the UI thread, then updates the camera and the views. It may be called on any thread. */
    protected fun updateState(changeState: () -> Unit): Unit = runOnUiThread {
        if (isDestroyed) return@runOnUiThread
        changeState()
        updateCamera()
        updateOverlay()
        updateViews()
    }

    private fun updateCamera() {
        val canOpenCamera = isInForeground && hasCameraPermission && cameraErrorMessage == null
        val request = if (canOpenCamera) cameraRequest else null
        if (request === activeRequest) return
        activeRequest = request
        streamInfo = null
        onStreamEnded()
        if (request == null) camera.closeStream() else camera.openStream(request)
    }

    private fun updateOverlay() {
        when {
            cameraRequest == null -> setOverlay(idleMessage, buttonText = null)
            !hasCameraPermission -> setOverlay("Underglass has no permission to use the camera.", "Allow the camera")
            cameraErrorMessage != null -> setOverlay("The camera is not available: $cameraErrorMessage.", "Try again")
            else -> setOverlay(message = null, buttonText = null)
        }
    }

    private fun setOverlay(message: String?, buttonText: String?) {
        overlay.isVisible = message != null
        overlayLabel.text = message
        overlayButton.isVisible = buttonText != null
        overlayButton.text = buttonText
    }

    private fun requestCameraPermission() {
        hasRequestedPermission = true
        requestPermissions(arrayOf(CAMERA), 0)
    }

    private fun retryCameraAccess() {
        when {
            hasCameraPermission -> updateState { cameraErrorMessage = null }
            shouldShowRequestPermissionRationale(CAMERA) -> requestCameraPermission()
            else -> {
                // Android no longer shows its permission dialog, so only the app's settings page can grant it.
                val packageUri = Uri.fromParts("package", packageName, null)
                startActivity(Intent(Settings.ACTION_APPLICATION_DETAILS_SETTINGS, packageUri))
            }
        }
    }
}
