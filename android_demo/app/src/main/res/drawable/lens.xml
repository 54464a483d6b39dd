<?xml version="1.0" encoding="utf-8"?>
<vector xmlns:android="http://schemas.android.com/apk/res/android"
    android:width="108dp" android:height="108dp" android:viewportWidth="108" android:viewportHeight="108">
    <path android:fillColor="#5ED3C6" android:pathData="M54,32a22,22 0 1,0 0.01,0z" />
    <path android:strokeColor="#000000" android:strokeWidth="2.5"
        android:pathData="M38,30v48M46,30v48M54,30v48M30,38h24M30,46h24M30,54h24M30,62h24M30,70h24" />
</vector>
