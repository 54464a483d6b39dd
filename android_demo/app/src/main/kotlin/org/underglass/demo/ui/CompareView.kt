package org.underglass.demo.ui

import android.content.Context
import android.graphics.Canvas
import android.graphics.Color
import android.graphics.Matrix
import android.graphics.Paint
import android.graphics.RectF
import android.view.MotionEvent
import android.view.View
import kotlin.math.min
import org.underglass.demo.camera.PreviewTarget
import org.underglass.demo.core.image.Orientation
import org.underglass.demo.core.image.Size
import org.underglass.demo.core.util.TripleBuffer
import org.underglass.demo.media.BitmapPair
import org.underglass.demo.media.setOrientation

/**
 * Shows the `before` bitmap of a [BitmapPair] left of a draggable divider, and its `after` bitmap right of it.
 *
 * @param context The activity.
 * @param beforeLabel The caption of the left side.
 * @param afterLabel The caption of the right side.
 */
class CompareView(context: Context, private val beforeLabel: String, private val afterLabel: String) :
    View(context), PreviewTarget {
    @Volatile override var previewFrames: TripleBuffer<BitmapPair>? = null

    /** A fixed pair, which is shown instead of [previewFrames] unless it is null. */
    var stillBitmaps: BitmapPair? = null
        set(value) {
            field = value
            invalidate()
        }

    /** Called for every frame, because rotating the device by 180 degrees causes no configuration change. */
    var orientationProvider: () -> Orientation = { Orientation() }

    /** If false, only the `after` bitmap is shown. */
    var isDividerVisible = true

    /** The divider's position, as a fraction of the image's width. */
    private var dividerFraction = 0.5f
    private var latestPreviewBitmaps: BitmapPair? = null
    private val imageToView = Matrix()
    private val imageBounds = RectF()
    private val bitmapPaint = Paint(Paint.FILTER_BITMAP_FLAG)
    private val overlayPaint = Paint(Paint.ANTI_ALIAS_FLAG)

    init {
        overlayPaint.textSize = context.toPixels(13).toFloat()
        contentDescription = "$beforeLabel on the left, $afterLabel on the right"
    }

    override fun requestRedraw() = postInvalidateOnAnimation()

    override fun onDraw(canvas: Canvas) {
        val bitmaps = acquireBitmaps() ?: return
        fitImageToView(bitmaps.size)
        canvas.drawBitmap(bitmaps.after, imageToView, bitmapPaint)
        if (!isDividerVisible) return

        val dividerX = imageBounds.left + dividerFraction * imageBounds.width()
        canvas.save()
        canvas.clipRect(imageBounds.left, imageBounds.top, dividerX, imageBounds.bottom)
        canvas.drawBitmap(bitmaps.before, imageToView, bitmapPaint)
        drawLabel(canvas, beforeLabel, imageBounds.left + context.toPixels(8))
        canvas.restore()

        canvas.save()
        canvas.clipRect(dividerX, imageBounds.top, imageBounds.right, imageBounds.bottom)
        drawLabel(canvas, afterLabel, imageBounds.right - context.toPixels(24) - overlayPaint.measureText(afterLabel))
        canvas.restore()

        drawDivider(canvas, dividerX)
    }

    override fun onTouchEvent(event: MotionEvent): Boolean {
        if (!imageBounds.isEmpty) {
            dividerFraction = ((event.x - imageBounds.left) / imageBounds.width()).coerceIn(0f, 1f)
        }
        invalidate()
        return true
    }

    private fun acquireBitmaps(): BitmapPair? {
        val frames = previewFrames
        latestPreviewBitmaps = if (frames == null) null else (frames.acquireLatest() ?: latestPreviewBitmaps)
        return stillBitmaps ?: latestPreviewBitmaps
    }

    /** Updates [imageToView] and [imageBounds] so that an oriented image of [size] is centered and fits the view. */
    private fun fitImageToView(size: Size) {
        imageToView.setOrientation(size, orientationProvider())
        updateImageBounds(size)
        val scale = min(width / imageBounds.width(), height / imageBounds.height())
        imageToView.postScale(scale, scale)
        imageToView.postTranslate(width / 2f, height / 2f)
        updateImageBounds(size)
    }

    private fun updateImageBounds(size: Size) {
        imageBounds.set(0f, 0f, size.width.toFloat(), size.height.toFloat())
        imageToView.mapRect(imageBounds)
    }

    private fun drawDivider(canvas: Canvas, x: Float) {
        val halfWidth = context.toPixels(1)
        val handleRadius = context.toPixels(12).toFloat()
        overlayPaint.color = Color.WHITE
        canvas.drawRect(x - halfWidth, imageBounds.top, x + halfWidth, imageBounds.bottom, overlayPaint)
        canvas.drawCircle(x, imageBounds.centerY(), handleRadius, overlayPaint)
    }

    private fun drawLabel(canvas: Canvas, text: String, left: Float) {
        val radius = context.toPixels(12).toFloat()
        val top = imageBounds.top + context.toPixels(8)
        val right = left + overlayPaint.measureText(text) + context.toPixels(16)
        overlayPaint.color = SCRIM_COLOR
        canvas.drawRoundRect(left, top, right, top + 2 * radius, radius, radius, overlayPaint)
        val baseline = top + radius - (overlayPaint.ascent() + overlayPaint.descent()) / 2
        overlayPaint.color = Color.WHITE
        canvas.drawText(text, left + context.toPixels(8), baseline, overlayPaint)
    }
}
