package org.underglass.demo.ui

import android.app.AlertDialog
import android.content.Intent
import android.graphics.Color
import android.graphics.Typeface
import android.net.Uri
import android.os.Bundle
import android.view.Gravity
import android.widget.PopupMenu
import org.underglass.demo.app
import org.underglass.demo.camera.CameraPipelineController
import org.underglass.demo.camera.CameraRequest
import org.underglass.demo.camera.RestoredStill
import org.underglass.demo.core.image.Orientation
import org.underglass.demo.core.image.StreamSizes
import org.underglass.demo.core.image.YuvFrame
import org.underglass.demo.core.inference.AcceleratorStatus
import org.underglass.demo.core.inference.BundledModel
import org.underglass.demo.core.inference.CameraMode
import org.underglass.demo.core.util.formatInvariant

/** The main screen: it shows the restored preview, captures or imports a still, and shows the restored still. */
class CameraActivity : BaseCameraActivity(BEFORE_LABEL, AFTER_LABEL) {
    /** The pipelines and the UI state of one selected [mode]. Its mutable state belongs to the UI thread. */
    private inner class Session(val mode: CameraMode) : CameraPipelineController.Listener {
        val controller = CameraPipelineController(app, mode, previewView, this)
        val acceleratorStatuses = linkedMapOf<BundledModel, List<AcceleratorStatus>>()

        /** Null until the preview pipeline is ready. */
        var cameraRequest: CameraRequest? = null
        var isStillPipelineReady = false
        var pipelineErrorMessage: String? = null
        var previewStatisticsText = ""

        /** True from a capture or import request until the still is restored or fails. */
        var isStillPending = false

        /** True while a pending still is being restored and no longer needs the camera. */
        var isRestoringStill = false

        /** The still on display, or null while the preview is shown. */
        var still: RestoredStill? = null
        var saveStatusMessage = ""
        var stillErrorMessage: String? = null

        override fun onAcceleratorSelected(model: BundledModel, statuses: List<AcceleratorStatus>) = updateState {
            acceleratorStatuses[model] = statuses
        }

        override fun onPreviewReady() = updateState {
            cameraRequest =
                CameraRequest(useMinimalProcessing = !mode.isSimulated) { supportedSizes ->
                    StreamSizes.selectForPanel(supportedSizes, mode.panel.sensorSize)
                }
        }

        override fun onStillPipelineReady() = updateState { isStillPipelineReady = true }

        override fun onPreviewStatistics(framesPerSecond: Double, restorationMs: Double, simulationMs: Double) {
            runOnUiThread {
                val parts = mutableListOf("%.1f fps".formatInvariant(framesPerSecond))
                parts += formatLatency(mode.panel.previewModel, restorationMs)
                val simulator = mode.panel.previewSimulator
                if (mode.isSimulated && simulator != null) parts += formatLatency(simulator, simulationMs)
                previewStatisticsText = parts.joinToString(" · ")
                if (session === this) updateViews()
            }
        }

        override fun onStillCaptured() = updateState { isRestoringStill = true }

        override fun onStillRestored(still: RestoredStill) = updateState { resetStillState(restoredStill = still) }

        override fun onSaveFinished(still: RestoredStill, statusMessage: String) = updateState {
            if (this.still === still) saveStatusMessage = statusMessage
        }

        override fun onStillFailed(reason: String) = updateState { resetStillState(errorMessage = reason) }

        override fun onPipelineFailed(reason: String) = updateState { pipelineErrorMessage = reason }

        /** Ends any pending still, and shows [restoredStill], [errorMessage] or, if both are null, only the preview. */
        fun resetStillState(restoredStill: RestoredStill? = null, errorMessage: String? = null) {
            isStillPending = false
            isRestoringStill = false
            still = restoredStill
            saveStatusMessage = "Saving…"
            stillErrorMessage = errorMessage
        }

        /** Returns the status of the last accelerator tried for [model], or null if none has been tried. */
        fun getFinalStatus(model: BundledModel?): AcceleratorStatus? = acceleratorStatuses[model]?.last()

        fun formatLatency(model: BundledModel, latencyMs: Double): String =
            "%s %.0f ms on %s".formatInvariant(model.networkName, latencyMs, getFinalStatus(model)?.acceleratorName)
    }

    /** Null until the catalog has been read. The preview thread also reads this reference. */
    @Volatile private var session: Session? = null
    private var availableModes = emptyList<CameraMode>()
    private var pendingImportUri: Uri? = null

    private val modeButton by lazy { createButton(onClick = ::showModeDialog) }
    private val moreButton by lazy { createButton("More", onClick = ::showMoreMenu) }
    private val warningBanner by lazy {
        createLabel(textSizeSp = 13f, color = Color.BLACK).apply {
            gravity = Gravity.CENTER
            typeface = Typeface.DEFAULT_BOLD
        }
    }
    private val stillView by lazy { CompareView(this, BEFORE_LABEL, AFTER_LABEL) }
    private val statusLabel by lazy { createStatusLabel(textSizeSp = 13f) }
    private val importButton by lazy { createButton("Import", onClick = ::openImagePicker) }
    private val shutterButton by lazy { createButton(isPrimary = true, onClick = ::captureOrDismissStill) }
    private val acceleratorButton by lazy { createButton(onClick = ::showAcceleratorDialog) }

    override val cameraRequest: CameraRequest?
        get() {
            val session = session ?: return null
            val needsCamera = session.pipelineErrorMessage == null && !session.isRestoringStill && session.still == null
            return if (needsCamera) session.cameraRequest else null
        }

    override val idleMessage: String?
        get() {
            val session = session
            return when {
                session?.pipelineErrorMessage != null -> "This mode cannot run: ${session.pipelineErrorMessage}."
                session?.still != null -> null
                session?.isRestoringStill == true -> "Restoring…"
                else -> "Checking the accelerators…"
            }
        }

    override fun onCreate(savedInstanceState: Bundle?) {
        super.onCreate(savedInstanceState)
        // Index 1 is above the preview and below the message overlay.
        previewContainer.addView(stillView, 1)
        val topRow = createRow(modeButton, moreButton, wideView = modeButton)
        val bottomRow = createRow(importButton, shutterButton, acceleratorButton, wideView = shutterButton)
        setScreenContent(
            createColumn(
                topRow,
                warningBanner,
                previewContainer,
                statusLabel,
                bottomRow,
                expandingView = previewContainer,
            )
        )
        app.stillHandler.post {
            val modes = app.catalog.modes
            val savedTitle = openPreferences().getString(MODE_PREFERENCE_KEY, null)
            updateState {
                availableModes = modes
                startSession(modes.firstOrNull { it.title == savedTitle } ?: modes.first())
            }
        }
    }

    override fun onDestroy() {
        session?.controller?.close()
        super.onDestroy()
    }

    @Deprecated("Its replacement, OnBackInvokedCallback, requires Android 13")
    override fun onBackPressed() {
        @Suppress("DEPRECATION") if (session?.still != null) captureOrDismissStill() else super.onBackPressed()
    }

    override fun onActivityResult(requestCode: Int, resultCode: Int, data: Intent?) = updateState {
        pendingImportUri = data?.data
        startPendingImport()
    }

    override fun processFrame(frame: YuvFrame) {
        session?.controller?.processFrame(frame)
    }

    override fun onStreamEnded() {
        val session = session ?: return
        val wasStillCancelled = session.controller.handleStreamEnd()
        if (wasStillCancelled) session.isStillPending = false
    }

    override fun updateViews() {
        val session = session
        val still = session?.still
        val isIdle = session != null && !session.isStillPending && session.pipelineErrorMessage == null
        val canCapture = session?.isStillPipelineReady == true && streamInfo != null
        modeButton.isEnabled = session?.isStillPending == false
        moreButton.isEnabled = modeButton.isEnabled
        importButton.isEnabled = isIdle
        shutterButton.isEnabled = isIdle && (still != null || canCapture)
        shutterButton.text = if (still == null) "Take photo" else "Back to camera"
        acceleratorButton.isEnabled = session != null
        previewView.isVisible = still == null
        stillView.isVisible = still != null
        stillView.stillBitmaps = still?.bitmaps
        stillView.orientationProvider = { still?.orientation ?: Orientation() }
        if (session == null) return

        val panel = session.mode.panel
        val modePrefix = if (session.mode.isSimulated) "Simulate" else "Panel:"
        modeButton.text = "$modePrefix ${panel.name}  ▾"
        val previewStatus = session.getFinalStatus(panel.previewModel)
        acceleratorButton.text =
            if (previewStatus?.isAccepted == true) "On ${previewStatus.acceleratorName}" else "Details"
        val warning = formatWarning(session.mode)
        warningBanner.isVisible = warning != null
        warningBanner.text = warning
        warningBanner.setBackgroundColor(WARNING_COLOR)
        statusLabel.text =
            when {
                still != null -> formatStillStatus(session, still)
                session.stillErrorMessage != null -> "Restoration failed: ${session.stillErrorMessage}."
                streamInfo != null -> session.previewStatisticsText
                else -> ""
            }
    }

    private fun formatWarning(mode: CameraMode): String? {
        val panel = mode.panel
        if (mode.isSimulated) return "SIMULATED: UDC-DMNet emulates the ${panel.name} panel"
        val streamSize = streamInfo?.size
        if (streamSize == null || streamSize == panel.sensorSize) return null
        return "${panel.name} was calibrated at ${panel.sensorSize}, which this camera does not support. " +
            "Its $streamSize frames are cropped and scaled."
    }

    private fun formatStillStatus(session: Session, still: RestoredStill): String {
        val panel = session.mode.panel
        val faceCountText = if (still.faceCount == 1) "1 face" else "${still.faceCount} faces"
        val faceStatus =
            when (session.getFinalStatus(panel.faceModel)?.isAccepted) {
                true -> " · $faceCountText in %.0f ms".formatInvariant(still.faceRefinementMs)
                false -> " · face model failed validation"
                null -> ""
            }
        val latency = session.formatLatency(panel.stillModel, still.restorationMs)
        return "$latency$faceStatus\n${session.saveStatusMessage}"
    }

    private fun startSession(mode: CameraMode, retryCrashedAccelerators: Boolean = false) {
        session?.controller?.close()
        val newSession = Session(mode)
        newSession.controller.startPipelines(retryCrashedAccelerators)
        session = newSession
        startPendingImport()
    }

    private fun captureOrDismissStill() = updateState {
        val session = session!!
        val shouldCapture = session.still == null
        session.resetStillState()
        session.isStillPending = shouldCapture
        if (shouldCapture) session.controller.requestStill(Orientation(getUprightRotation()))
    }

    private fun openImagePicker() {
        val intent = Intent(Intent.ACTION_OPEN_DOCUMENT).addCategory(Intent.CATEGORY_OPENABLE).setType("image/*")
        startActivityForResult(intent, 0)
    }

    /** Imports [pendingImportUri] if there is a session. The picker can return to a recreated activity without one. */
    private fun startPendingImport() {
        val session = session ?: return
        val uri = pendingImportUri ?: return
        session.controller.importImage(uri)
        pendingImportUri = null
        session.resetStillState()
        session.isStillPending = true
        session.isRestoringStill = true
    }

    private fun showModeDialog() {
        val titles = availableModes.map { it.title }.toTypedArray()
        val selectedIndex = availableModes.indexOf(session?.mode)
        AlertDialog.Builder(this)
            .setTitle("Select a panel")
            .setSingleChoiceItems(titles, selectedIndex) { dialog, index ->
                dialog.dismiss()
                val mode = availableModes[index]
                app.stillHandler.post { openPreferences().edit().putString(MODE_PREFERENCE_KEY, mode.title).apply() }
                updateState { startSession(mode) }
            }
            .show()
    }

    private fun showAcceleratorDialog() {
        val session = session!!
        val paragraphs =
            session.acceleratorStatuses.map { (model, statuses) ->
                "$model\n" + statuses.joinToString("\n", transform = ::formatAcceleratorStatus)
            }
        AlertDialog.Builder(this)
            .setTitle("Accelerators")
            .setMessage(paragraphs.joinToString("\n\n"))
            .setPositiveButton("Close", null)
            .setNeutralButton("Check again") { _, _ ->
                updateState { startSession(session.mode, retryCrashedAccelerators = true) }
            }
            .show()
    }

    private fun formatAcceleratorStatus(status: AcceleratorStatus): String {
        val decision = if (status.isAccepted) "in use" else "rejected"
        return "${status.acceleratorName} $decision: ${status.reason}"
    }

    private fun showMoreMenu() {
        val panel = session!!.mode.panel
        val popup = PopupMenu(this, moreButton)
        fun addItem(title: String, onClick: () -> Unit) {
            popup.menu.add(title).setOnMenuItemClickListener {
                onClick()
                true
            }
        }

        addItem("Calibrate a panel") { startActivity(Intent(this, CalibrationActivity::class.java)) }
        addItem("Benchmark") {
            val intent = Intent(this, BenchmarkActivity::class.java)
            intent.putExtra(BenchmarkActivity.EXTRA_PANEL_NAME, panel.name)
            startActivity(intent)
        }
        addItem("Licences", ::showLicenceDialog)
        popup.show()
    }

    private fun showLicenceDialog() {
        val licensedPanels = availableModes.map { it.panel }.distinct().filter { it.licences.isNotEmpty() }
        val paragraphs =
            listOf("Underglass, TensorFlow Lite, Kotlin and MediaPipe's face models: Apache License 2.0.") +
                licensedPanels.map { "The weights of ${it.name}: ${it.licences.joinToString(" ")}" }
        AlertDialog.Builder(this)
            .setTitle("Licences")
            .setMessage(paragraphs.joinToString("\n\n"))
            .setPositiveButton("Close", null)
            .show()
    }

    private fun openPreferences() = getSharedPreferences(PREFERENCES_NAME, MODE_PRIVATE)

    private companion object {
        const val BEFORE_LABEL = "Before"
        const val AFTER_LABEL = "Restored"
        const val PREFERENCES_NAME = "choices"
        const val MODE_PREFERENCE_KEY = "mode"
    }
}
