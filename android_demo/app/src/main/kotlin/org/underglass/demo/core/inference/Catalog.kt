package org.underglass.demo.core.inference

import org.json.JSONObject
import org.underglass.demo.core.image.Encoding
import org.underglass.demo.core.image.Size

/**
 * A model in the app's assets.
 *
 * @property networkName The name of its network, such as `photo`.
 * @property size The size of its input and output images.
 * @property files The directory that [GoldenData] reads.
 */
class BundledModel(val networkName: String, val size: Size, val files: FileSource) {
    override fun toString() = "$networkName $size"
}

/**
 * The bundled models of one panel, which is the display in front of a camera.
 *
 * @param entry An element of `panels` in `catalog.json`.
 * @param assets The root of the app's assets.
 */
class Panel(entry: JSONObject, assets: FileSource) {
    val name: String = entry.getString("name")

    /** The transfer function of the models' inputs and outputs. */
    val encoding = Encoding.valueOf(entry.getString("encoding").uppercase())

    /** False if the panel's calibration images were tagged as sRGB although they had another transfer function. */
    val followsSrgbTag = entry.optBoolean("follows_srgb_tag", true)

    /** The licence terms of the weights. */
    val licences: List<String> = entry.getJSONArray("licences").run { List(length(), ::getString) }

    private val modelsByRole = parseModels(entry.getJSONObject("models"), assets)

    /** Restores preview frames, at half the sensor's width and height. */
    val previewModel = modelsByRole.getValue("viewfinder")

    /** Restores stills, at the sensor's size. */
    val stillModel = modelsByRole.getValue("still")

    /** Refines the faces of a restored still. Null if the bundle has no face network for this panel. */
    val faceModel = modelsByRole["faces"]

    /** Applies the panel's degradation to a preview frame. Null if the panel cannot be simulated. */
    val previewSimulator = modelsByRole["viewfinder_simulator"]

    /** Applies the panel's degradation to a still. Null if the panel cannot be simulated. */
    val stillSimulator = modelsByRole["still_simulator"]

    /** The image size at which the panel was calibrated. */
    val sensorSize = stillModel.size

    private fun parseModels(entries: JSONObject, assets: FileSource): Map<String, BundledModel> =
        entries.keys().asSequence().associateWith { role ->
            val entry = entries.getJSONObject(role)
            val dimensions = entry.getJSONArray("size")
            val size = Size(dimensions.getInt(0), dimensions.getInt(1))
            BundledModel(entry.getString("network"), size, assets.resolveDirectory(entry.getString("folder")))
        }
}

/**
 * A way to use a panel's models.
 *
 * @property panel The panel whose models restore the frames.
 * @property isSimulated True if the app degrades each frame first. False if the camera is physically under the panel.
 */
data class CameraMode(val panel: Panel, val isSimulated: Boolean) {
    /** The menu label. It is also the stored preference value, so changing it resets the user's selection. */
    val title = if (isSimulated) "Simulate ${panel.name}" else "This camera is under ${panel.name}"
}

/**
 * The contents of `catalog.json`, which `workflows/android_bundle.py` writes for `underglass bundle`.
 *
 * @property assets The root of the app's assets.
 */
class Catalog(val assets: FileSource) {
    val panels: List<Panel> =
        assets.readJson("catalog.json").getJSONArray("panels").let { entries ->
            List(entries.length()) { Panel(entries.getJSONObject(it), assets) }
        }

    /** All modes, the default first. Simulated modes lead, since restoring for an absent panel damages an image. */
    val modes: List<CameraMode> =
        panels.filter { it.stillSimulator != null }.map { CameraMode(it, isSimulated = true) } +
            panels.map { CameraMode(it, isSimulated = false) }
}
