package org.underglass.demo.ui

import android.app.Activity
import android.graphics.Color
import android.os.Bundle
import android.widget.CheckBox
import android.widget.ScrollView
import java.util.concurrent.atomic.AtomicBoolean
import org.underglass.demo.INFERENCE_THREAD_COUNT
import org.underglass.demo.app
import org.underglass.demo.core.benchmark.Benchmark
import org.underglass.demo.core.benchmark.Measurement
import org.underglass.demo.core.image.MAX_PSNR_DB
import org.underglass.demo.core.inference.Accelerator
import org.underglass.demo.core.inference.BundledModel
import org.underglass.demo.core.inference.GoldenData
import org.underglass.demo.core.util.formatInvariant
import org.underglass.demo.device.AndroidDeviceMonitor
import org.underglass.demo.device.createAccelerators
import org.underglass.demo.device.getDeviceInfo

/**
 * Runs the benchmark of `underglass bench --android` in the foreground, on the restoration models of one panel.
 *
 * The intent's [EXTRA_PANEL_NAME] names the panel.
 */
class BenchmarkActivity : Activity() {
    private data class BenchmarkCase(val model: BundledModel, val accelerator: Accelerator)

    /** The cancellation flag of the running benchmark, or null if none is running. */
    private var cancellationFlag: AtomicBoolean? = null

    /** The measurements by model and accelerator name. The UI thread owns them. */
    private val results = linkedMapOf<BundledModel, MutableMap<String, Measurement>>()

    private val descriptionLabel by lazy {
        createLabel("Each model on each accelerator, $SETTINGS_TEXT.", textSizeSp = 13f)
    }
    private val resultList by lazy { createColumn() }
    private val sustainedRunCheckBox by lazy {
        CheckBox(this).apply { text = "Then run each continuously for $SUSTAINED_SECONDS seconds" }
    }
    private val startButton by lazy { createButton("Start", isPrimary = true, onClick = ::startOrCancelBenchmark) }

    override fun onCreate(savedInstanceState: Bundle?) {
        super.onCreate(savedInstanceState)
        val scrollView = ScrollView(this)
        scrollView.addView(resultList)
        setScreenContent(
            createColumn(
                createLabel("Benchmark", textSizeSp = 20f),
                descriptionLabel,
                scrollView,
                createRow(sustainedRunCheckBox),
                createRow(startButton),
                expandingView = scrollView,
            )
        )
    }

    /** Cancels the benchmark, because Android moves a background process to its slow cores. */
    override fun onPause() {
        cancellationFlag?.set(true)
        super.onPause()
    }

    private fun startOrCancelBenchmark() {
        val flag = cancellationFlag
        if (flag == null) startBenchmark() else flag.set(true)
    }

    private fun startBenchmark() {
        val isCancelled = AtomicBoolean()
        cancellationFlag = isCancelled
        val sustainedSeconds = if (sustainedRunCheckBox.isChecked) SUSTAINED_SECONDS else 0
        results.clear()
        updateViews()
        app.stillHandler.post {
            val device = getDeviceInfo()
            runOnUiThread {
                descriptionLabel.text =
                    "${device.model} (${device.soc}), Android ${device.androidVersion}, " +
                        "runtime ${device.runtimeVersion}.\n$SETTINGS_TEXT."
            }
            runCases(sustainedSeconds, isCancelled)
            runOnUiThread {
                cancellationFlag = null
                updateViews()
            }
        }
    }

    private fun listCases(): List<BenchmarkCase> {
        val panel = app.catalog.panels.first { it.name == intent.getStringExtra(EXTRA_PANEL_NAME) }
        val models = listOfNotNull(panel.previewModel, panel.stillModel, panel.faceModel)
        val accelerators = createAccelerators(this, INFERENCE_THREAD_COUNT, cacheDirectory = null)
        return models.flatMap { model -> accelerators.map { BenchmarkCase(model, it) } }
    }

    private fun runCases(sustainedSeconds: Int, isCancelled: AtomicBoolean) {
        val benchmark = Benchmark(AndroidDeviceMonitor(this), isCancelled::get)

        // All latency measurements precede the sustained runs, which heat the device.
        val successfulCases = linkedMapOf<BenchmarkCase, Measurement>()
        for (case in listCases()) {
            if (isCancelled.get()) return
            val goldenData = GoldenData(case.model.files)
            val measurement =
                benchmark.measureModel(goldenData, case.accelerator, RUN_COUNT, sustainedSeconds = 0) {
                    showMeasurement(case.model, it)
                }
            if (measurement.errorMessage == null) successfulCases[case] = measurement
        }
        if (sustainedSeconds == 0) return

        for ((case, measurement) in successfulCases) {
            if (isCancelled.get()) return
            val goldenData = GoldenData(case.model.files)
            benchmark.measureModel(goldenData, case.accelerator, runCount = 0, sustainedSeconds) {
                val merged =
                    measurement.copy(sustainedIntervals = it.sustainedIntervals, errorMessage = it.errorMessage)
                showMeasurement(case.model, merged)
            }
        }
    }

    private fun showMeasurement(model: BundledModel, measurement: Measurement) = runOnUiThread {
        val measurementsByAccelerator = results.getOrPut(model) { linkedMapOf() }
        measurementsByAccelerator[measurement.acceleratorName] = measurement
        updateViews()
    }

    private fun updateViews() {
        val isRunning = cancellationFlag != null
        startButton.text = if (isRunning) "Stop" else "Start"
        sustainedRunCheckBox.isEnabled = !isRunning
        resultList.removeAllViews()
        for ((model, measurements) in results) {
            resultList.addView(createLabel("$model", textSizeSp = 16f, color = ACCENT_COLOR))
            for (measurement in measurements.values) {
                val color = if (measurement.errorMessage == null) Color.WHITE else WARNING_COLOR
                resultList.addView(createLabel(formatMeasurement(measurement), color = color))
            }
        }
    }

    private fun formatMeasurement(measurement: Measurement): String {
        val lines = mutableListOf<String>()
        if (measurement.medianMs != null) {
            lines += "median %.1f ms, p95 %.1f ms".formatInvariant(measurement.medianMs, measurement.p95Ms)
        }
        if (measurement.psnrDb != null) {
            val accuracy =
                if (measurement.psnrDb == MAX_PSNR_DB) "output identical to the host's"
                else "PSNR against the host %.1f dB".formatInvariant(measurement.psnrDb)
            lines +=
                "startup %.0f ms, peak %.0f MB, %s"
                    .formatInvariant(measurement.startupMs, measurement.peakMemoryMb, accuracy)
        }
        if (measurement.sustainedIntervals.isNotEmpty()) {
            val first = measurement.sustainedIntervals.first()
            val last = measurement.sustainedIntervals.last()
            lines +=
                "over %.0f s: median from %.1f to %.1f ms, throttling %s"
                    .formatInvariant(last.endSeconds, first.medianMs, last.medianMs, last.thermalState.status)
        }
        if (measurement.errorMessage != null) lines += measurement.errorMessage
        return "${measurement.acceleratorName}: ${lines.joinToString("\n")}"
    }

    companion object {
        /** The intent extra that holds the name of a bundled panel. */
        const val EXTRA_PANEL_NAME = "panel"

        private const val RUN_COUNT = 20
        private const val SUSTAINED_SECONDS = 30
        private val SETTINGS_TEXT = "$RUN_COUNT runs on $INFERENCE_THREAD_COUNT threads"
    }
}
