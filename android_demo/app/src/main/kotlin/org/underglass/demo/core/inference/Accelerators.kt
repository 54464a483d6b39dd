package org.underglass.demo.core.inference

import java.io.File
import org.underglass.demo.core.image.MAX_PSNR_DB
import org.underglass.demo.core.util.formatInvariant
import org.underglass.demo.core.util.formatRootCause

/**
 * A processor on which a model can run.
 *
 * @property name `NPU`, `GPU` or `CPU`, as the UI and `underglass bench --android` spell it.
 * @property loadNetwork Loads a model on it. Throws if the device or this build does not support the accelerator.
 */
class Accelerator(val name: String, val loadNetwork: (GoldenData) -> Network) {
    val isCpu = name == CPU_NAME

    companion object {
        private const val CPU_NAME = "CPU"

        /** Returns the accelerator that runs XNNPACK on [threadCount] CPU threads. */
        fun createCpu(threadCount: Int) = Accelerator(CPU_NAME) { TfliteNetwork(it.readModel(), threadCount) }
    }
}

/**
 * The decision on one accelerator for one model.
 *
 * @property acceleratorName The [Accelerator.name].
 * @property isAccepted Whether the accelerator passed validation.
 * @property reason The explanation that the UI shows.
 */
data class AcceleratorStatus(val acceleratorName: String, val isAccepted: Boolean, val reason: String)

/**
 * The result of comparing an accelerator's output with the golden data.
 *
 * @property psnrDb The PSNR of the worst output against the host's.
 * @property executionPlanLength The [Network.executionPlanLength].
 * @property errorMessage Why the accelerator is rejected, or null if it is accepted.
 */
class ValidationResult(val psnrDb: Double, val executionPlanLength: Int, val errorMessage: String?)

/**
 * Checks that an accelerator's output is accurate and that it executes at least part of the model.
 *
 * @param accelerator The accelerator that loaded [network].
 * @param goldenData The expected output.
 * @param network The loaded model, after it has run on the test input of [goldenData].
 * @return The measured values, and an error message if a check failed.
 */
fun validateAccelerator(accelerator: Accelerator, goldenData: GoldenData, network: Network): ValidationResult {
    val psnrDb = goldenData.computeWorstPsnr(network)
    val planLength = network.executionPlanLength
    // A model with one operator has a plan of one node whether or not it is delegated.
    val isUndelegated = planLength >= goldenData.operatorCount && goldenData.operatorCount > 1
    val errorMessage =
        when {
            psnrDb < goldenData.minPsnrDb ->
                "output PSNR against the host is %.1f dB, expected at least %.1f dB"
                    .formatInvariant(psnrDb, goldenData.minPsnrDb)
            isUndelegated && !accelerator.isCpu -> "all $planLength operators fall back to the CPU"
            else -> null
        }
    return ValidationResult(psnrDb, planLength, errorMessage)
}

/**
 * The result of selecting an accelerator for one model.
 *
 * @property network The model on the accepted accelerator, which the caller must close, or null if all were rejected.
 * @property statuses One entry for each accelerator that was considered, in order.
 */
class AcceleratorSelection(val network: Network?, val statuses: List<AcceleratorStatus>)

/**
 * Selects the first accelerator that passes validation for a model.
 *
 * A driver can crash the process. A marker file therefore exists for the duration of each attempt, and an accelerator
 * whose marker remains from an earlier process is skipped. The CPU is never skipped.
 *
 * @param accelerators The candidates, in order of preference.
 * @param markerDirectory The directory for the marker files. It is created if it is missing.
 */
class AcceleratorSelector(private val accelerators: List<Accelerator>, private val markerDirectory: File) {
    /** Tries each accelerator on [goldenData] until one passes, and returns the loaded network with all decisions. */
    fun selectAccelerator(goldenData: GoldenData): AcceleratorSelection {
        val statuses = mutableListOf<AcceleratorStatus>()
        markerDirectory.mkdirs()
        for (accelerator in accelerators) {
            val markerFile = File(markerDirectory, "${accelerator.name}-${goldenData.modelSha256}")
            val hasCrashed = !markerFile.createNewFile()
            if (hasCrashed && !accelerator.isCpu) {
                statuses += AcceleratorStatus(accelerator.name, false, "the app terminated during its last validation")
                continue
            }
            var network: Network? = null
            val status =
                try {
                    network = accelerator.loadNetwork(goldenData)
                    runValidation(accelerator, goldenData, network)
                } catch (error: Throwable) { // A missing library throws an Error, not an Exception.
                    AcceleratorStatus(accelerator.name, false, error.formatRootCause())
                }
            statuses += status
            if (!status.isAccepted) network?.close()
            markerFile.delete()
            if (status.isAccepted) return AcceleratorSelection(network, statuses)
        }
        return AcceleratorSelection(null, statuses)
    }

    /** Deletes all marker files, so that accelerators that crashed are tried again. */
    fun clearCrashMarkers() {
        markerDirectory.deleteRecursively()
    }

    private fun runValidation(accelerator: Accelerator, goldenData: GoldenData, network: Network): AcceleratorStatus {
        goldenData.fillInputs(network)
        network.runInference()
        val result = validateAccelerator(accelerator, goldenData, network)
        if (result.errorMessage != null) return AcceleratorStatus(accelerator.name, false, result.errorMessage)
        val accuracy =
            if (result.psnrDb == MAX_PSNR_DB) "output is identical to the host's"
            else "output PSNR against the host is %.1f dB".formatInvariant(result.psnrDb)
        val plan = "${goldenData.operatorCount} operators run in ${result.executionPlanLength} execution steps"
        return AcceleratorStatus(accelerator.name, true, "$accuracy; $plan")
    }
}
