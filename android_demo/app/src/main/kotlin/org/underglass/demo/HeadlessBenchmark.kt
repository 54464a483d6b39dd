package org.underglass.demo

import android.app.Activity
import android.app.Instrumentation
import android.content.Context
import android.os.Bundle
import java.io.File
import org.underglass.demo.core.benchmark.Benchmark
import org.underglass.demo.core.inference.FileSource
import org.underglass.demo.core.inference.GoldenData
import org.underglass.demo.device.AndroidDeviceMonitor
import org.underglass.demo.device.createAccelerators
import org.underglass.demo.device.getDeviceInfo

/**
 * The entry point that `underglass bench --android` starts with `am instrument`, once for each model and accelerator.
 *
 * Each measurement therefore has its own process, which isolates its memory usage and any driver crash.
 * `bench/android/benchmark.py` refers to this class by name.
 */
class HeadlessBenchmark : Instrumentation() {
    private lateinit var arguments: Bundle

    override fun onCreate(arguments: Bundle) {
        this.arguments = arguments
        start()
    }

    override fun onStart() {
        runHeadlessBenchmark(targetContext, getArgument = { name -> arguments.getString(name)!! }) { key, json ->
            val status = Bundle()
            status.putString(key, json)
            sendStatus(0, status)
        }
        finish(Activity.RESULT_OK, Bundle())
    }
}

/**
 * Benchmarks one model on one accelerator.
 *
 * @param context The app's context.
 * @param getArgument Returns the instrumentation argument with the given name: `folder` (the directory of the golden
 *   data), `accelerator`, `threads`, `runs` or `seconds` (the duration of the sustained run).
 * @param sendResult Receives the device's description under the key `phone`, and then the cumulative result of each
 *   stage under the key `measurement`.
 */
fun runHeadlessBenchmark(
    context: Context,
    getArgument: (name: String) -> String,
    sendResult: (key: String, json: String) -> Unit,
) {
    sendResult("phone", getDeviceInfo().toJson())
    // Without a compilation cache, the startup time is that of a first launch.
    val accelerators = createAccelerators(context, getArgument("threads").toInt(), cacheDirectory = null)
    val accelerator = accelerators.single { it.name == getArgument("accelerator") }
    val goldenData = GoldenData(FileSource.fromDirectory(File(getArgument("folder"))))
    val runCount = getArgument("runs").toInt()
    val sustainedSeconds = getArgument("seconds").toInt()
    val benchmark = Benchmark(AndroidDeviceMonitor(context))
    benchmark.measureModel(goldenData, accelerator, runCount, sustainedSeconds) { measurement ->
        sendResult("measurement", measurement.toJson())
    }
}
