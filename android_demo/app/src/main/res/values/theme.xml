<?xml version="1.0" encoding="utf-8"?>
<resources>
    <style name="Underglass" parent="android:Theme.Material.NoActionBar">
        <item name="android:colorAccent">#5ED3C6</item>
        <item name="android:navigationBarColor">@android:color/black</item>
        <item name="android:statusBarColor">@android:color/black</item>
        <item name="android:windowBackground">@android:color/black</item>
    </style>
</resources>
