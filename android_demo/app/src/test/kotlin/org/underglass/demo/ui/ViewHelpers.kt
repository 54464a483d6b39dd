package org.underglass.demo.ui

import android.app.Activity
import android.app.AlertDialog
import android.graphics.Bitmap
import android.graphics.Canvas
import android.graphics.Color
import android.view.View
import android.view.ViewGroup
import android.widget.TextView
import java.io.File
import org.junit.Assert.assertTrue
import org.robolectric.shadows.ShadowDialog
import org.underglass.demo.core.BUILD_DIRECTORY

/** Returns this view and all its visible descendants, or nothing if this view is not visible. */
fun View.listVisibleViews(): List<View> {
    if (!isVisible) return emptyList()
    val children = if (this is ViewGroup) List(childCount, ::getChildAt) else emptyList()
    return listOf(this) + children.flatMap { it.listVisibleViews() }
}

/** Returns the dialog that was shown last. */
fun getLatestAlertDialog() = ShadowDialog.getLatestDialog() as AlertDialog

private fun Activity.listTextViews() = window.decorView.listVisibleViews().filterIsInstance<TextView>()

/** Returns whether the text of a visible view contains a match of the regular expression [pattern]. */
fun Activity.isTextShown(pattern: String): Boolean = listTextViews().any { Regex(pattern).containsMatchIn(it.text) }

/** Asserts that the text of a visible view contains a match of the regular expression [pattern]. */
fun Activity.assertTextShown(pattern: String) =
    assertTrue("no match of \"$pattern\" in ${listTextViews().map { it.text }}", isTextShown(pattern))

/** Returns the one visible button whose text starts with [textPrefix]. */
fun Activity.findButton(textPrefix: String): TextView =
    listTextViews().single { it.isClickable && it.text.startsWith(textPrefix) }

/** Clicks the button whose text starts with [textPrefix], and asserts that it was enabled. */
fun Activity.clickButton(textPrefix: String) {
    val button = findButton(textPrefix)
    assertTrue("button \"$textPrefix\" is disabled", button.isEnabled)
    assertTrue(button.performClick())
}

/** Returns this view drawn on a black background. */
fun View.renderToBitmap(): Bitmap {
    val bitmap = Bitmap.createBitmap(width, height, Bitmap.Config.ARGB_8888)
    val canvas = Canvas(bitmap)
    canvas.drawColor(Color.BLACK)
    draw(canvas)
    return bitmap
}

/** Saves this view as `build/screens/`[name]`.png` for visual inspection. No test reads the file. */
fun View.saveScreenshot(name: String) {
    val file = File(BUILD_DIRECTORY, "screens/$name.png")
    file.parentFile!!.mkdirs()
    file.outputStream().use { renderToBitmap().compress(Bitmap.CompressFormat.PNG, 100, it) }
}

/** Saves this activity's window as the screenshot [name]. */
fun Activity.saveScreenshot(name: String) = window.decorView.saveScreenshot(name)
