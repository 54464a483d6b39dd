package org.underglass.demo.ui

import android.app.Activity
import android.content.Context
import android.content.res.ColorStateList
import android.graphics.Color
import android.graphics.drawable.GradientDrawable
import android.graphics.drawable.RippleDrawable
import android.view.Gravity
import android.view.View
import android.view.ViewGroup.LayoutParams.MATCH_PARENT
import android.view.ViewGroup.LayoutParams.WRAP_CONTENT
import android.view.WindowInsets
import android.view.WindowManager
import android.widget.Button
import android.widget.LinearLayout
import android.widget.TextView

const val ACCENT_COLOR = 0xFF5ED3C6.toInt()
const val WARNING_COLOR = 0xFFFFC857.toInt()

/** The translucent background of text that is drawn over an image. */
const val SCRIM_COLOR = 0xB0000000.toInt()
private const val SURFACE_COLOR = 0xFF24282B.toInt()
private const val DISABLED_COLOR = 0xFF70767A.toInt()

/** Returns the length [dp], given in density-independent pixels, in screen pixels. */
fun Context.toPixels(dp: Int): Int = (dp * resources.displayMetrics.density).toInt()

/** Whether this view is `VISIBLE`. Setting it to false makes the view `GONE`. */
var View.isVisible: Boolean
    get() = visibility == View.VISIBLE
    set(value) {
        visibility = if (value) View.VISIBLE else View.GONE
    }

/** Returns a padded view that shows [text] at [textSizeSp] in [color]. */
fun Context.createLabel(text: String = "", textSizeSp: Float = 14f, color: Int = Color.WHITE): TextView {
    val label = TextView(this)
    label.text = text
    label.textSize = textSizeSp
    label.setTextColor(color)
    label.setPadding(toPixels(16), toPixels(6), toPixels(16), toPixels(6))
    return label
}

/** Returns an empty label with centered text of [textSizeSp], which reserves two lines so that the layout is stable. */
fun Context.createStatusLabel(textSizeSp: Float): TextView {
    val label = createLabel(textSizeSp = textSizeSp)
    label.gravity = Gravity.CENTER
    label.minLines = 2
    return label
}

/** Returns a rounded button that shows [text] and calls [onClick]. It has the accent color if [isPrimary]. */
fun Context.createButton(text: String = "", isPrimary: Boolean = false, onClick: () -> Unit): Button {
    val shape = GradientDrawable()
    shape.cornerRadius = toPixels(24).toFloat()
    shape.color = createStateColors(if (isPrimary) ACCENT_COLOR else SURFACE_COLOR, SURFACE_COLOR)

    val button = Button(this)
    button.background = RippleDrawable(ColorStateList.valueOf(DISABLED_COLOR), shape, null)
    button.setTextColor(createStateColors(if (isPrimary) Color.BLACK else Color.WHITE, DISABLED_COLOR))
    button.setPadding(toPixels(12), 0, toPixels(12), 0)
    button.text = text
    button.isAllCaps = false
    button.setOnClickListener { onClick() }
    return button
}

private fun createStateColors(enabledColor: Int, disabledColor: Int): ColorStateList {
    val states = arrayOf(intArrayOf(android.R.attr.state_enabled), intArrayOf())
    return ColorStateList(states, intArrayOf(enabledColor, disabledColor))
}

/** Returns a horizontal layout of [views] with equal widths, except that [wideView] is twice as wide. */
fun Context.createRow(vararg views: View, wideView: View? = null): LinearLayout {
    val row = LinearLayout(this)
    row.gravity = Gravity.CENTER_VERTICAL
    row.isBaselineAligned = false
    row.setPadding(toPixels(8), toPixels(6), toPixels(8), toPixels(6))
    for (view in views) {
        val weight = if (view === wideView) 2f else 1f
        val layoutParams = LinearLayout.LayoutParams(0, toPixels(48), weight)
        layoutParams.setMargins(toPixels(4), 0, toPixels(4), 0)
        row.addView(view, layoutParams)
    }
    return row
}

/** Returns a vertical layout of [views], in which [expandingView] fills the remaining height. */
fun Context.createColumn(vararg views: View, expandingView: View? = null): LinearLayout {
    val column = LinearLayout(this)
    column.orientation = LinearLayout.VERTICAL
    for (view in views) {
        val layoutParams =
            if (view === expandingView) LinearLayout.LayoutParams(MATCH_PARENT, 0, 1f)
            else LinearLayout.LayoutParams(MATCH_PARENT, WRAP_CONTENT, 0f)
        column.addView(view, layoutParams)
    }
    return column
}

/** Shows [content] inset from the system bars and the display cutout, and keeps the screen on. */
fun Activity.setScreenContent(content: View) {
    content.setOnApplyWindowInsetsListener { view, windowInsets ->
        val insets = windowInsets.getInsets(WindowInsets.Type.systemBars() or WindowInsets.Type.displayCutout())
        view.setPadding(insets.left, insets.top, insets.right, insets.bottom)
        WindowInsets.CONSUMED
    }
    window.addFlags(WindowManager.LayoutParams.FLAG_KEEP_SCREEN_ON)
    setContentView(content)
}
