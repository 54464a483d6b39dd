package org.underglass.demo.camera

import android.content.Context
import android.graphics.ImageFormat
import android.hardware.camera2.CameraCaptureSession
import android.hardware.camera2.CameraCharacteristics
import android.hardware.camera2.CameraDevice
import android.hardware.camera2.CameraManager
import android.hardware.camera2.CameraMetadata
import android.hardware.camera2.CaptureRequest
import android.hardware.camera2.CaptureResult
import android.hardware.camera2.TotalCaptureResult
import android.hardware.camera2.params.OutputConfiguration
import android.hardware.camera2.params.SessionConfiguration
import android.media.ImageReader
import org.underglass.demo.app
import org.underglass.demo.core.image.Size
import org.underglass.demo.core.image.YuvFrame
import org.underglass.demo.core.util.TripleBuffer
import org.underglass.demo.core.util.formatRootCause

/**
 * The configuration with which to open the camera.
 *
 * @property useMinimalProcessing Whether to disable the camera's image enhancements. See [CameraControls].
 * @property selectSize Selects the stream size from the camera's supported sizes.
 */
class CameraRequest(val useMinimalProcessing: Boolean, val selectSize: (List<Size>) -> Size)

/**
 * The properties of an open camera stream.
 *
 * @property size The size of its frames.
 * @property supportedSizes All YUV sizes that the camera supports.
 * @property sensorDegrees The camera's `SENSOR_ORIENTATION`.
 * @property unsupportedControls The controls that calibration needs and the camera lacks.
 */
class StreamInfo(
    val size: Size,
    val supportedSizes: List<Size>,
    val sensorDegrees: Int,
    val unsupportedControls: List<String>,
)

/**
 * One YUV stream from the front camera, which supplies both the preview and the stills.
 *
 * The methods are asynchronous and may be called on any thread. The callbacks run on the camera thread.
 *
 * @param context Provides the camera service and the camera thread.
 * @param onStreamStarted Called when the stream has been configured.
 * @param onFrameAvailable Called when [frames] has a new frame, and not again until that frame is acquired.
 * @param onCameraError Called with the reason when the camera fails to open or stops. The camera is then closed.
 */
class FrontCamera(
    context: Context,
    private val onStreamStarted: (StreamInfo) -> Unit,
    private val onFrameAvailable: () -> Unit,
    private val onCameraError: (String) -> Unit,
) {
    /** The newest frame, for one consumer thread. */
    val frames = TripleBuffer(::YuvFrame)

    private val cameraManager = context.getSystemService(CameraManager::class.java)!!
    private val handler = context.app.cameraHandler
    private var connection: Connection? = null

    /** Closes any open stream and opens a new one for [request]. */
    fun openStream(request: CameraRequest) {
        handler.post {
            connection?.close()
            val newConnection = Connection()
            newConnection.runIfOpen { newConnection.openDevice(request) }
            connection = newConnection
        }
    }

    /** Locks exposure, white balance and focus if [isLocked], or unlocks them. Closing the stream also unlocks them. */
    fun setLocked(isLocked: Boolean) {
        handler.post {
            val current = connection ?: return@post
            current.runIfOpen { current.submitRepeatingRequest(isLocked) }
        }
    }

    /** Closes the stream, if one is open, and releases the camera. */
    fun closeStream() {
        handler.post { connection?.close() }
    }

    /** The resources of one [openStream] call. Camera2 callbacks can still arrive after it is closed. */
    private inner class Connection {
        private var isClosed = false
        private var device: CameraDevice? = null
        private var imageReader: ImageReader? = null
        private var session: CameraCaptureSession? = null
        private lateinit var controls: CameraControls

        /** Identifies the current lock request, because results of an earlier one may still be in flight. */
        private var lockTag: Any? = null

        /** The sensor timestamp of the first frame for which all locks were engaged. */
        private var firstLockedTimestamp = NOT_LOCKED

        private val lockCallback =
            object : CameraCaptureSession.CaptureCallback() {
                override fun onCaptureCompleted(
                    session: CameraCaptureSession,
                    request: CaptureRequest,
                    result: TotalCaptureResult,
                ) {
                    val isAwaitingLock = firstLockedTimestamp == NOT_LOCKED && request.tag === lockTag
                    if (isAwaitingLock && controls.areLocksEngaged(result)) {
                        firstLockedTimestamp = result[CaptureResult.SENSOR_TIMESTAMP]!!
                    }
                }
            }

        /** Runs [block] and reports its exceptions. Any Camera2 call can fail when another app takes the camera. */
        inline fun runIfOpen(block: () -> Unit) {
            try {
                if (!isClosed) block()
            } catch (error: Exception) {
                closeWithError(error.formatRootCause())
            }
        }

        fun closeWithError(reason: String) {
            if (!isClosed) onCameraError(reason)
            close()
        }

        fun close() {
            isClosed = true
            device?.close()
            imageReader?.close()
            device = null
            imageReader = null
        }

        fun openDevice(request: CameraRequest) {
            val cameraId = cameraManager.cameraIdList.firstOrNull(::isFrontFacing)
            if (cameraId == null) {
                closeWithError("this device has no front camera")
                return
            }
            val characteristics = cameraManager.getCameraCharacteristics(cameraId)
            val configurations = characteristics[CameraCharacteristics.SCALER_STREAM_CONFIGURATION_MAP]!!
            val supportedSizes =
                configurations.getOutputSizes(ImageFormat.YUV_420_888).map { Size(it.width, it.height) }
            val size = request.selectSize(supportedSizes)
            val sensorDegrees = characteristics[CameraCharacteristics.SENSOR_ORIENTATION]!!
            controls = CameraControls(characteristics, request.useMinimalProcessing)
            val streamInfo = StreamInfo(size, supportedSizes, sensorDegrees, controls.unsupportedControls)

            val reader = ImageReader.newInstance(size.width, size.height, ImageFormat.YUV_420_888, MAX_IMAGES)
            reader.setOnImageAvailableListener({ runIfOpen { copyLatestImage(it, size) } }, handler)
            imageReader = reader
            cameraManager.openCamera(cameraId, handler::post, createDeviceCallback(streamInfo))
        }

        fun submitRepeatingRequest(isLocked: Boolean) {
            val session = session ?: return
            lockTag = if (isLocked) Any() else null
            firstLockedTimestamp = NOT_LOCKED
            val builder = device!!.createCaptureRequest(CameraDevice.TEMPLATE_PREVIEW)
            builder.addTarget(imageReader!!.surface)
            builder.setTag(lockTag)
            controls.configureRequest(builder, isLocked)
            val repeatingRequest = builder.build()
            if (controls.hasAutofocus) {
                // The trigger is sent once. In the repeating request it would restart autofocus on every frame.
                builder[CaptureRequest.CONTROL_AF_TRIGGER] =
                    if (isLocked) CameraMetadata.CONTROL_AF_TRIGGER_START else CameraMetadata.CONTROL_AF_TRIGGER_CANCEL
                session.capture(builder.build(), null, handler)
            }
            session.setRepeatingRequest(repeatingRequest, if (isLocked) lockCallback else null, handler)
        }

        private fun isFrontFacing(cameraId: String): Boolean {
            val characteristics = cameraManager.getCameraCharacteristics(cameraId)
            return characteristics[CameraCharacteristics.LENS_FACING] == CameraMetadata.LENS_FACING_FRONT
        }

        private fun createDeviceCallback(streamInfo: StreamInfo): CameraDevice.StateCallback =
            object : CameraDevice.StateCallback() {
                override fun onOpened(camera: CameraDevice) {
                    if (isClosed) {
                        camera.close()
                        return
                    }
                    device = camera
                    runIfOpen { createSession(camera, streamInfo) }
                }

                override fun onDisconnected(camera: CameraDevice) {
                    camera.close()
                    closeWithError("it was disconnected, or another app opened it")
                }

                override fun onError(camera: CameraDevice, errorCode: Int) {
                    camera.close()
                    val reason =
                        when (errorCode) {
                            ERROR_CAMERA_IN_USE,
                            ERROR_MAX_CAMERAS_IN_USE -> "another app is using it"
                            ERROR_CAMERA_DISABLED -> "it is disabled by a device policy"
                            else -> "Camera2 reported error code $errorCode"
                        }
                    closeWithError(reason)
                }
            }

        private fun createSession(camera: CameraDevice, streamInfo: StreamInfo) {
            val callback =
                object : CameraCaptureSession.StateCallback() {
                    override fun onConfigured(configuredSession: CameraCaptureSession) = runIfOpen {
                        session = configuredSession
                        submitRepeatingRequest(isLocked = false)
                        onStreamStarted(streamInfo)
                    }

                    override fun onConfigureFailed(failedSession: CameraCaptureSession) =
                        closeWithError("configuring a ${streamInfo.size} YUV stream failed")
                }
            val outputs = listOf(OutputConfiguration(imageReader!!.surface))
            camera.createCaptureSession(
                SessionConfiguration(SessionConfiguration.SESSION_REGULAR, outputs, handler::post, callback)
            )
        }

        private fun copyLatestImage(reader: ImageReader, size: Size) {
            val image = reader.acquireLatestImage() ?: return
            image.use {
                val frame = frames.writeBuffer
                val (yPlane, uPlane, vPlane) = image.planes
                frame.y.copyFrom(yPlane.buffer, yPlane.rowStride, yPlane.pixelStride)
                frame.u.copyFrom(uPlane.buffer, uPlane.rowStride, uPlane.pixelStride)
                frame.v.copyFrom(vPlane.buffer, vPlane.rowStride, vPlane.pixelStride)
                frame.size = size
                frame.isLocked = image.timestamp >= firstLockedTimestamp
            }
            val shouldNotify = frames.publishBuffer()
            if (shouldNotify) onFrameAvailable()
        }
    }

    private companion object {
        /** The number of images that the `ImageReader` can hold at once. */
        const val MAX_IMAGES = 3
        const val NOT_LOCKED = Long.MAX_VALUE
    }
}
