// Package logging builds the daemon's logger.
//
// Verbosity N enables slog.Level(-N). Both formats escape control characters, so
// a name that a user chose cannot forge a line.
package logging

import (
	"flag"
	"io"
	"log/slog"
	"strconv"

	"k8s.io/klog/v2"
)

// Format is how lines are written.
type Format string

// The formats.
const (
	Text Format = "text"
	JSON Format = "json"
)

// levelFlows is the level of the lines about single flows. Whoever asks for it
// wants every line, so from here down nothing is rate-limited.
const levelFlows = slog.Level(-4)

// Options configure a logger.
type Options struct {
	Verbosity int
	Format    Format
}

// New returns a logger that writes to w and limits how often a message repeats.
func New(w io.Writer, options Options) *slog.Logger {
	settings := &slog.HandlerOptions{Level: slog.Level(-options.Verbosity), ReplaceAttr: readable}
	var handler slog.Handler = slog.NewTextHandler(w, settings)
	if options.Format == JSON {
		handler = slog.NewJSONHandler(w, settings)
	}
	return slog.New(limited{Handler: handler, limits: &limits{}})
}

// readable names every verbose level DEBUG, where slog would write "DEBUG+1",
// and gives durations their unit, which JSON would drop.
func readable(groups []string, attr slog.Attr) slog.Attr {
	if attr.Value.Kind() == slog.KindDuration {
		return slog.String(attr.Key, attr.Value.Duration().String())
	}
	if len(groups) == 0 && attr.Key == slog.LevelKey {
		if level, ok := attr.Value.Any().(slog.Level); ok && level < slog.LevelInfo {
			return slog.String(slog.LevelKey, slog.LevelDebug.String())
		}
	}
	return attr
}

// CaptureLibraries sends what client-go and the standard library log to log.
func CaptureLibraries(log *slog.Logger, verbosity int) {
	slog.SetDefault(log)
	klog.SetSlogLogger(log)
	// klog checks a verbosity of its own first, and only a flag can set it.
	var flags flag.FlagSet
	klog.InitFlags(&flags)
	_ = flags.Set("v", strconv.Itoa(verbosity))
}
