"""Work on whole models: source -> inventory -> plan -> encoding -> sink. Also calibration and evaluation."""
