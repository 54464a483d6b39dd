package org.underglass.demo.media

import org.junit.Assert.assertEquals
import org.junit.Test
import org.junit.runner.RunWith
import org.robolectric.annotation.GraphicsMode
import org.underglass.demo.TfliteRobolectricRunner
import org.underglass.demo.core.VECTORS
import org.underglass.demo.core.computeMaxError
import org.underglass.demo.core.getObjects
import org.underglass.demo.core.image.Encoding
import org.underglass.demo.core.image.Orientation
import org.underglass.demo.core.loadImage

/** Tests the bitmap conversions. */
@RunWith(TfliteRobolectricRunner::class)
@GraphicsMode(GraphicsMode.Mode.NATIVE)
class BitmapsTest {
    @Test
    fun exifOrientationsMatchPillow() {
        for (case in VECTORS.getObjects("orientations")) {
            val stored = case.loadImage("stored").toBitmap(Encoding.SRGB)
            val upright = stored.applyOrientation(Orientation.fromExif(case.getInt("tag")))
            assertEquals("$case", 0, upright.toRgbImage().computeMaxError(case.loadImage("upright")))
        }
    }
}
