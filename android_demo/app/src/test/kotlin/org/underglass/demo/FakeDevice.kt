package org.underglass.demo

import android.Manifest
import android.graphics.ImageFormat
import android.hardware.camera2.CameraCaptureSession
import android.hardware.camera2.CameraCharacteristics
import android.hardware.camera2.CameraManager
import android.hardware.camera2.CameraMetadata
import android.hardware.camera2.CaptureRequest
import android.hardware.camera2.CaptureResult
import android.media.Image
import android.media.ImageReader
import android.os.Handler
import android.os.Looper
import android.provider.MediaStore
import android.util.Size as AndroidSize
import android.view.Surface
import java.time.Duration
import org.junit.Assert.assertTrue
import org.junit.runners.model.FrameworkMethod
import org.robolectric.Robolectric
import org.robolectric.RobolectricTestRunner
import org.robolectric.RuntimeEnvironment
import org.robolectric.Shadows.shadowOf
import org.robolectric.annotation.Implementation
import org.robolectric.annotation.Implements
import org.robolectric.annotation.RealObject
import org.robolectric.internal.bytecode.InstrumentationConfiguration
import org.robolectric.shadow.api.Shadow
import org.robolectric.shadows.ShadowCameraCharacteristics
import org.robolectric.shadows.StreamConfigurationMapBuilder
import org.robolectric.shadows.TotalCaptureResultBuilder
import org.underglass.demo.core.PlaneBuffer
import org.underglass.demo.core.SELFIE_VECTOR
import org.underglass.demo.core.loadPlanes

/** Runs `testClass` in Robolectric, with TFLite in the system class loader: only one loader may own its library. */
class TfliteRobolectricRunner(testClass: Class<*>) : RobolectricTestRunner(testClass) {
    override fun createClassLoaderConfig(method: FrameworkMethod): InstrumentationConfiguration =
        InstrumentationConfiguration.Builder(super.createClassLoaderConfig(method))
            .doNotAcquirePackage("org.tensorflow.")
            .build()
}

/**
 * Sets up Robolectric's device with a gallery, a back camera, and a front camera that delivers test vectors as frames.
 *
 * @param supportsAllControls If false, the cameras have fixed focus and cannot disable their image enhancements.
 * @param hasCameraPermission Whether the permission is initially granted.
 */
class FakeDevice(private val supportsAllControls: Boolean = true, hasCameraPermission: Boolean = true) {
    val app = RuntimeEnvironment.getApplication().app
    val cameraManager = shadowOf(app.getSystemService(CameraManager::class.java))
    val gallery: FakeMediaStore = Robolectric.setupContentProvider(FakeMediaStore::class.java, MediaStore.AUTHORITY)
    private var sensorTimestamp = 0L

    val isStreaming
        get() = FakeImageReader.openInstance != null

    init {
        FakeImageReader.openInstance = null
        FakeCaptureSession.singleRequests.clear()
        if (hasCameraPermission) grantCameraPermission()
        cameraManager.addCamera(BACK_CAMERA_ID, createCharacteristics(CameraMetadata.LENS_FACING_BACK, 90))
        cameraManager.addCamera(FRONT_CAMERA_ID, createCharacteristics(CameraMetadata.LENS_FACING_FRONT, 270))
    }

    /** Grants the permission, as the user would in the system settings. */
    fun grantCameraPermission() = shadowOf(app).grantPermissions(Manifest.permission.CAMERA)

    /** Advances the clock by [advanceSeconds], then runs every thread's queued tasks and the tasks that they post. */
    fun waitUntilIdle(advanceSeconds: Long = 0) {
        shadowOf(Looper.getMainLooper()).idleFor(Duration.ofSeconds(advanceSeconds))
        val workerLoopers = listOf(app.cameraHandler, app.previewHandler, app.stillHandler).map { it.looper }
        repeat(IDLE_ROUND_COUNT) { for (looper in workerLoopers + Looper.getMainLooper()) shadowOf(looper).idle() }
    }

    /**
     * Delivers one frame for the repeating request, and asserts that the app closes the image.
     *
     * @param planes The frame's Y, U and V planes.
     * @param isExposureLocked Whether the capture result reports auto-exposure as locked or as still searching.
     */
    fun sendFrame(planes: List<PlaneBuffer> = loadSelfiePlanes(), isExposureLocked: Boolean = true) {
        val reader = FakeImageReader.openInstance!!
        val repeatingRequest = FakeCaptureSession.repeatingRequest!!
        val exposureState =
            if (isExposureLocked) CameraMetadata.CONTROL_AE_STATE_LOCKED else CameraMetadata.CONTROL_AE_STATE_SEARCHING
        sensorTimestamp += 1
        val result =
            TotalCaptureResultBuilder.newBuilder()
                .set(CaptureResult.SENSOR_TIMESTAMP, sensorTimestamp)
                .set(CaptureResult.CONTROL_AE_STATE, exposureState)
                .build()
        val image = FakeImage(planes, sensorTimestamp)
        app.cameraHandler.post {
            repeatingRequest.callback?.onCaptureCompleted(repeatingRequest.session, repeatingRequest.request, result)
            reader.pendingImage = image
            reader.listener.onImageAvailable(reader.realReader)
        }
        shadowOf(app.cameraHandler.looper).idle()
        assertTrue("the app did not close the camera image", image.isClosed)
    }

    /** Returns the planes of a 2048x1536 portrait, with padded rows and interleaved chroma. */
    fun loadSelfiePlanes() = SELFIE_VECTOR.loadPlanes(rowPadding = 64, chromaPixelStride = 2)

    /** Returns the value of [key] in the repeating request, or null if the app has not set it. */
    fun <T> getRequestedValue(key: CaptureRequest.Key<T>): T? = FakeCaptureSession.repeatingRequest!!.request[key]

    private fun createCharacteristics(lensFacing: Int, sensorDegrees: Int): CameraCharacteristics {
        val configurations = StreamConfigurationMapBuilder.newBuilder()
        for ((width, height) in listOf(4096 to 3072, 2048 to 1536, 1920 to 1080, 640 to 480)) {
            configurations.addOutputSize(ImageFormat.YUV_420_888, AndroidSize(width, height))
        }
        // Mode 1 is FAST. Mode 0 is OFF for noise reduction and sharpening, and CONTRAST_CURVE for tone mapping.
        val processingModes = if (supportsAllControls) intArrayOf(0, 1) else intArrayOf(1)
        // These are OFF, AUTO and CONTINUOUS_PICTURE.
        val autofocusModes = if (supportsAllControls) intArrayOf(0, 1, 4) else intArrayOf(0)
        val characteristics = ShadowCameraCharacteristics.newCameraCharacteristics()
        with(shadowOf(characteristics)) {
            set(CameraCharacteristics.LENS_FACING, lensFacing)
            set(CameraCharacteristics.SENSOR_ORIENTATION, sensorDegrees)
            set(CameraCharacteristics.SCALER_STREAM_CONFIGURATION_MAP, configurations.build())
            set(CameraCharacteristics.CONTROL_AE_LOCK_AVAILABLE, true)
            set(CameraCharacteristics.CONTROL_AWB_LOCK_AVAILABLE, true)
            set(CameraCharacteristics.CONTROL_AF_AVAILABLE_MODES, autofocusModes)
            set(CameraCharacteristics.NOISE_REDUCTION_AVAILABLE_NOISE_REDUCTION_MODES, processingModes)
            set(CameraCharacteristics.EDGE_AVAILABLE_EDGE_MODES, processingModes)
            set(CameraCharacteristics.TONEMAP_AVAILABLE_TONE_MAP_MODES, processingModes)
        }
        return characteristics
    }

    companion object {
        const val FRONT_CAMERA_ID = "1"
        private const val BACK_CAMERA_ID = "0"

        /** This exceeds the length of the app's longest chain of tasks that post to another thread. */
        private const val IDLE_ROUND_COUNT = 6
    }
}

/** The Robolectric shadow of `ImageReader`, registered in `robolectric.properties`. */
@Implements(ImageReader::class)
class FakeImageReader {
    @RealObject lateinit var realReader: ImageReader
    lateinit var listener: ImageReader.OnImageAvailableListener
    var pendingImage: Image? = null
    private val fakeSurface by lazy { Shadow.newInstanceOf(Surface::class.java) }

    @Implementation
    fun setOnImageAvailableListener(listener: ImageReader.OnImageAvailableListener, handler: Handler) {
        check(openInstance == null) { "the previous ImageReader was not closed" }
        this.listener = listener
        openInstance = this
    }

    @Implementation fun getSurface(): Surface = fakeSurface

    @Implementation
    fun acquireLatestImage(): Image? {
        val image = pendingImage
        pendingImage = null
        return image
    }

    @Implementation
    fun close() {
        if (openInstance === this) openInstance = null
    }

    companion object {
        @Volatile var openInstance: FakeImageReader? = null
    }
}

/** The Robolectric shadow of `CameraCaptureSession`, registered in `robolectric.properties`. It records requests. */
@Implements(className = "android.hardware.camera2.impl.CameraCaptureSessionImpl")
class FakeCaptureSession {
    /** The [request] and [callback] of a `setRepeatingRequest` call on [session]. */
    class RepeatingRequest(
        val session: CameraCaptureSession,
        val request: CaptureRequest,
        val callback: CameraCaptureSession.CaptureCallback?,
    )

    @RealObject lateinit var realSession: CameraCaptureSession

    @Implementation
    fun setRepeatingRequest(
        request: CaptureRequest,
        callback: CameraCaptureSession.CaptureCallback?,
        handler: Handler,
    ): Int {
        repeatingRequest = RepeatingRequest(realSession, request, callback)
        return SEQUENCE_ID
    }

    @Implementation
    fun capture(request: CaptureRequest, callback: CameraCaptureSession.CaptureCallback?, handler: Handler): Int {
        singleRequests += request
        return SEQUENCE_ID
    }

    companion object {
        private const val SEQUENCE_ID = 0
        @Volatile var repeatingRequest: RepeatingRequest? = null
        val singleRequests = mutableListOf<CaptureRequest>()
    }
}

private class FakeImage(private val planeBuffers: List<PlaneBuffer>, private val sensorTimestamp: Long) : Image() {
    @Volatile var isClosed = false

    override fun getPlanes(): Array<Plane> =
        Array(3) { index ->
            object : Plane() {
                override fun getBuffer() = planeBuffers[index].buffer.duplicate()

                override fun getRowStride() = planeBuffers[index].rowStride

                override fun getPixelStride() = planeBuffers[index].pixelStride
            }
        }

    override fun getTimestamp() = sensorTimestamp

    override fun getFormat() = ImageFormat.YUV_420_888

    override fun getWidth() = 2048

    override fun getHeight() = 1536

    override fun getTransform() = 0

    override fun getScalingMode() = 0

    override fun close() {
        isClosed = true
    }
}
