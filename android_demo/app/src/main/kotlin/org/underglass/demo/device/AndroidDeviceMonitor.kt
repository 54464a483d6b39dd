package org.underglass.demo.device

import android.content.Context
import android.os.Build
import android.os.PowerManager
import java.io.File
import org.json.JSONObject
import org.tensorflow.lite.TensorFlowLite
import org.underglass.demo.core.benchmark.DeviceMonitor
import org.underglass.demo.core.benchmark.ThermalState

/** A [DeviceMonitor] that reads the system clock, `/proc/self/status`, and the `PowerManager` of `context`. */
class AndroidDeviceMonitor(context: Context) : DeviceMonitor {
    private val powerManager = context.getSystemService(PowerManager::class.java)!!

    override fun getTimeNanos() = System.nanoTime()

    override fun getResidentBytes(): Long {
        val line = File("/proc/self/status").useLines { lines -> lines.first { it.startsWith("VmRSS:") } }
        val kibibytes = line.filter(Char::isDigit).toLong()
        return kibibytes * 1024
    }

    override fun getThermalState(): ThermalState {
        val status = THERMAL_STATUS_NAMES.getOrElse(powerManager.currentThermalStatus) { "unknown" }
        val headroom = powerManager.getThermalHeadroom(0).toDouble()
        return ThermalState(status, headroom.takeIf { it.isFinite() })
    }

    private companion object {
        /** Indexed by `PowerManager.THERMAL_STATUS_*`. */
        val THERMAL_STATUS_NAMES = listOf("none", "light", "moderate", "severe", "critical", "emergency", "shutdown")
    }
}

/**
 * The hardware and software on which a benchmark runs.
 *
 * @property model The device's manufacturer and model.
 * @property soc The model of its system on a chip.
 * @property androidVersion The Android release, such as `15`.
 * @property runtimeVersion The version of the TensorFlow Lite runtime.
 */
class DeviceInfo(val model: String, val soc: String, val androidVersion: String, val runtimeVersion: String) {
    /** Returns the single-line JSON that `bench/android/benchmark.py` parses. */
    fun toJson(): String =
        JSONObject()
            .put("model", model)
            .put("soc", soc)
            .put("android", androidVersion)
            .put("runtime", runtimeVersion)
            .toString()
}

/** Returns the description of this device. It loads the runtime's native library, so avoid the UI thread. */
fun getDeviceInfo() =
    DeviceInfo(
        model = "${Build.MANUFACTURER} ${Build.MODEL}",
        soc = Build.SOC_MODEL,
        androidVersion = Build.VERSION.RELEASE,
        runtimeVersion = TensorFlowLite.runtimeVersion(),
    )
