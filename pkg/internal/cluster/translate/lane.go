package translate

import (
	"fmt"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/cluster/object"
)

// maxQuoted bounds how much of a user's annotation a message repeats.
const maxQuoted = 40

// lane chooses where a port's new flows start. The cases are in order of precedence.
func (v *View) lane(port *model.Port, wish LaneChoice) (model.Lane, model.LaneReason) {
	switch {
	case port.Key.Protocol == model.SCTP:
		return model.Direct, model.ReasonProtocol
	case port.Balancing.Proxy != 0:
		return model.Relay, model.ReasonProxyHeader
	case v.direct:
		return model.Direct, model.ReasonNode
	case wish == DirectLane:
		return model.Direct, model.ReasonAnnotation
	case wish == RelayLane:
		return model.Relay, model.ReasonAnnotation
	case v.settings.DefaultLane == DirectLane:
		return model.Direct, model.ReasonDefault
	default:
		return model.Relay, model.ReasonDefault
	}
}

// isAdaptive reports whether the port's flows may go direct while it is busy. That holds if it has the relay lane only
// through the default `auto`, and does not carry DNS.
func (v *View) isAdaptive(port *model.Port) bool {
	return port.Lane == model.Relay && port.LaneReason == model.ReasonDefault &&
		v.settings.DefaultLane != RelayLane && !port.DNS
}

// laneWish reads a sluice/lane annotation. One that is absent or wrong gives AutoLane.
func laneWish(annotation string) LaneChoice {
	if wish := LaneChoice(annotation); wish == RelayLane || wish == DirectLane {
		return wish
	}
	return AutoLane
}

// CheckLaneAnnotation says what is wrong with an annotation that sluice ignores.
func CheckLaneAnnotation(annotation string) error {
	if annotation == "" || laneWish(annotation) != AutoLane {
		return nil
	}
	return fmt.Errorf("annotation %s is %.*q, not relay or direct; the default applies", object.LaneAnnotation,
		maxQuoted, annotation)
}
