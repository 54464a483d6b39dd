package org.underglass.demo.device

import android.content.Context
import java.io.File
import org.tensorflow.lite.Delegate
import org.tensorflow.lite.gpu.GpuDelegate
import org.tensorflow.lite.gpu.GpuDelegateFactory
import org.underglass.demo.core.inference.Accelerator
import org.underglass.demo.core.inference.TfliteNetwork

private const val QNN_DELEGATE_CLASS = "com.qualcomm.qti.QnnDelegate"

/**
 * Lists the accelerators that the app can try. Support for one is checked only when it loads a model.
 *
 * @param context Locates the app's native libraries.
 * @param threadCount The number of CPU threads.
 * @param cacheDirectory Where the delegates cache compiled models, or null to compile on every load.
 * @return Qualcomm's NPU, the GPU and the CPU, in order of preference.
 */
fun createAccelerators(context: Context, threadCount: Int, cacheDirectory: File?): List<Accelerator> =
    listOf(
        Accelerator("NPU") {
            TfliteNetwork(it.readModel(), threadCount, createQnnDelegate(context, cacheDirectory, it.modelSha256))
        },
        Accelerator("GPU") {
            TfliteNetwork(it.readModel(), threadCount, createGpuDelegate(cacheDirectory, it.modelSha256))
        },
        Accelerator.createCpu(threadCount),
    )

private fun createGpuDelegate(cacheDirectory: File?, modelToken: String): Delegate {
    val options = GpuDelegateFactory.Options()
    options.setInferencePreference(GpuDelegateFactory.Options.INFERENCE_PREFERENCE_SUSTAINED_SPEED)
    if (cacheDirectory != null) options.setSerializationParams(cacheDirectory.path, modelToken)
    return GpuDelegate(options)
}

/**
 * Creates Qualcomm's QNN delegate for the Hexagon NPU, which QNN calls HTP.
 *
 * It uses reflection because the libraries are proprietary and a build may omit them.
 */
private fun createQnnDelegate(context: Context, cacheDirectory: File?, modelToken: String): Delegate {
    val delegateClass = loadQnnDelegateClass()
    check(hasQnnCapability(delegateClass, "HTP_RUNTIME_QUANTIZED")) {
        "this device has no Hexagon NPU that the Qualcomm delegate supports"
    }

    val options = loadQnnNestedClass("Options").getConstructor().newInstance()
    fun setOption(name: String, value: Any) {
        options.javaClass.getMethod("set$name", value.javaClass).invoke(options, value)
    }
    fun setEnumOption(name: String, constantName: String) {
        setOption(name, getQnnConstant("Options\$$name", constantName))
    }

    setEnumOption("BackendType", "HTP_BACKEND")
    setEnumOption("HtpPerformanceMode", "HTP_PERFORMANCE_SUSTAINED_HIGH_PERFORMANCE")
    // FP16 lets the NPU run float operators, such as those on the face network's component boxes.
    if (hasQnnCapability(delegateClass, "HTP_RUNTIME_FP16")) setEnumOption("HtpPrecision", "HTP_PRECISION_FP16")
    setOption("SkelLibraryDir", context.applicationInfo.nativeLibraryDir)
    if (cacheDirectory != null) {
        setOption("CacheDir", cacheDirectory.path)
        setOption("ModelToken", modelToken)
    }
    return delegateClass.getConstructor(options.javaClass).newInstance(options) as Delegate
}

private fun loadQnnDelegateClass(): Class<*> =
    try {
        Class.forName(QNN_DELEGATE_CLASS)
    } catch (_: ClassNotFoundException) {
        error("this build has no Qualcomm delegate")
    } catch (cause: Throwable) {
        error("cannot load the Qualcomm delegate: $cause")
    }

private fun loadQnnNestedClass(name: String): Class<*> = Class.forName("$QNN_DELEGATE_CLASS\$$name")

private fun getQnnConstant(enumName: String, constantName: String): Any =
    loadQnnNestedClass(enumName).getField(constantName).get(null)!!

private fun hasQnnCapability(delegateClass: Class<*>, capabilityName: String): Boolean {
    val capability = getQnnConstant("Capability", capabilityName)
    return delegateClass.getMethod("checkCapability", capability.javaClass).invoke(null, capability) == true
}
